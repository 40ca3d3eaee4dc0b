"""A path as the user typed it."""

import os
from pathlib import Path

from trainer.errors import ConfigError

LONGEST_NAME = 255  # bytes, on the common file systems


def user_path(text: str | Path) -> Path:
    """Expands ~ as a shell does: a name that only starts with one stays as it is."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if any(len(os.fsencode(part)) > LONGEST_NAME for part in path.parts):
        raise ConfigError(f"A name in {text} is longer than {LONGEST_NAME} bytes. Shorten it.")
    return path
