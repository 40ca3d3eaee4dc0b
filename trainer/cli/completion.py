"""Tab completion: Hydra's scripts for each shell, with the trainer's commands, flags and keys."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from hydra.core.object_type import ObjectType

from trainer.cli.parsers import COMMANDS, parser_for
from trainer.config.command import Command
from trainer.config.compose import draft
from trainer.config.context import ConfigContext
from trainer.config.hydra_adapter import ConfigFiles, completion_plugins
from trainer.config.roles import Role, TaskDeclaration
from trainer.config.schema import flatten, keys_with
from trainer.config.sweeps import SweepWords
from trainer.errors import ConfigError, TrainerError
from trainer.utils.console import messages
from trainer.utils.files import user_path

_TAKE_NO_SETTINGS = ("list", "compare")
_PRIMARY_FLAGS = (("--config-path", "-cp"), ("--config-name", "-cn"))
# Other candidates are left out, because bash would run the $(...) in a file's name.
_PLAIN = re.compile(r"[\w./=+,@~-]+")


def shell_completion(words: Sequence[str]) -> None:
    action, _, shell = words[0].partition("=") if len(words) == 1 else ("", "", "")
    plugins = completion_plugins()
    if action not in ("install", "uninstall", "query") or shell not in plugins:
        raise ConfigError(
            f"-sc takes install=SHELL or uninstall=SHELL, for {', '.join(sorted(plugins))}. "
            'For example: eval "$(trainer -sc install=bash)"'
        )
    if action == "query":
        line, point = os.environ.get("COMP_LINE", ""), os.environ.get("COMP_POINT", "")
        with messages(quiet=True):
            found = candidates(line[: int(point)] if point.isdecimal() else line)
        print(("\n" if shell == "fish" else " ").join(found))
        return
    # Hydra names the command after argv[0], which under `python -m` would be python itself.
    program, sys.argv[0] = sys.argv[0], "trainer"
    try:
        getattr(plugins[shell][0], action)()
    finally:
        sys.argv[0] = program


def candidates(line: str) -> list[str]:
    """What the last word of a command line may become."""
    try:
        _, *earlier, last = shlex.split(line + "\0")
    except ValueError:  # The cursor is inside quotes, or still in the program's name.
        return []
    word, found = last.removesuffix("\0"), set[str]()
    with suppress(TrainerError, OSError):  # Half a command may well be a wrong one.
        found.update(_all_candidates(earlier, word))
    return sorted(each for each in found if each.startswith(word) and _PLAIN.fullmatch(each))


def _all_candidates(earlier: list[str], word: str) -> Iterator[str]:
    command = earlier[0] if earlier and earlier[0] in COMMANDS else ""
    flags = parser_for(command).flags()
    if word.startswith("-"):
        yield from flags
        return
    if earlier and (flag := flags.get(earlier[-1])) and flag.nargs != 0:
        yield from flag.choices or ()
        if flag.dest == "config_name" and (path := _context_of(earlier).config_path):
            yield from (file.stem for file in user_path(path).glob("*.yaml"))
        return
    if command == "list":
        yield from ("optim", "sched", "task")
    needs_run = command in ("eval", "predict", "export", "replay") and len(earlier) == 1
    if command in _TAKE_NO_SETTINGS or needs_run:
        return  # The shell goes on to complete file names.
    if not earlier:
        yield from COMMANDS

    context = _context_of(earlier)
    settings = [each for each in earlier if "=" in each and not each.startswith("-")]
    key, equals, text = word.partition("=")
    if not equals:
        sign = key[: len(key) - len(key.lstrip("+~"))]
        yield from (sign + each for each in _keys(key.lstrip("+~"), settings, context))
        return
    done, comma, text = text.rpartition(",")  # In a sweep, each value completes by itself.
    values = _values(key.lstrip("+"), text, settings, context)
    yield from (f"{key}={done}{comma}{value}" for value in values)


def _context_of(words: list[str]) -> ConfigContext:
    parts = [p for word in words for p in (word.split("=", 1) if word[:1] == "-" else [word])]

    def after(*flags: str) -> list[str]:
        return [value for flag, value in pairwise(parts) if flag in flags]

    path, name = ([None, *after(*flags)][-1] for flags in _PRIMARY_FLAGS)
    return ConfigContext(tuple(after("--config-dir", "-cd")), path, name)


def _keys(start: str, settings: list[str], context: ConfigContext) -> Iterator[str]:
    """Groups and keys, each as far as its next dot."""
    loader = ConfigFiles(context).loader
    yield "hydra/"
    for parent in ("", "hydra/") if start.startswith("hydra/") else ("",):
        groups = loader.get_group_options(parent.rstrip("/"), ObjectType.GROUP)
        yield from (
            f"{parent}{group}=" for group in groups if group not in ("hydra", "__pycache__")
        )
    sweep = SweepWords.read(settings, context)
    values = {"hydra": sweep.hydra_values()} if start.startswith("hydra.") else _first_job(sweep)
    for key in flatten(values):
        rest, dot, _ = key[len(start) :].partition(".")
        yield key[: len(start)] + rest + (dot or "=")


def _values(key: str, start: str, settings: list[str], context: ConfigContext) -> Iterator[str]:
    files = ConfigFiles(context)
    if files.is_group(key):
        yield from files.options(key)
    if key == "resume":
        yield "auto"
    path_keys = keys_with(Role.NAME | Role.PATH)
    if key.startswith("task."):
        task = TaskDeclaration.of_section(_first_job(SweepWords.read(settings, context))["task"])
        path_keys = [f"task.{name}" for name in task.having(Role.PATH)]
    if key in path_keys:
        folder = start[: start.rfind("/") + 1]
        for path in user_path(folder).iterdir():
            if not path.name.startswith(".") or start[len(folder) :].startswith("."):
                yield f"{folder}{path.name}/" if path.is_dir() else folder + path.name


def _first_job(sweep: SweepWords) -> dict[str, Any]:
    """The config of the words typed so far. Of several values for a key, it takes the first."""
    first = {key: next(iter(axis.values)) for key, axis in sweep.axes.items()}
    values = draft(Command.read(sweep.words_at(first), sweep.context), skip_missing=True).values
    return {key: value for key, value in values.items() if key != "hydra"}
