"""The errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class TrainerError(Exception):
    """Bad config or input. The message names the cause and the fix; the exit status is 2."""


class ConfigError(TrainerError, ValueError):
    """A setting is misspelt, out of range or cannot take effect."""


class DataError(TrainerError):
    """A data file or model is missing, broken or ambiguous."""


class CheckpointError(TrainerError):
    """A checkpoint is missing, damaged or too new, or some state cannot be stored in one."""


class TrainingFailed(RuntimeError):
    """The run diverged or could not be saved. The exit status is 1."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, with a leading space; empty if none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]}?" if close else ""
