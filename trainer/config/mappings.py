"""Turns the dict that `trainer.run` was given into the words of the command that it equals."""

import enum
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf

from trainer.config.overrides import TypedWord, escape, is_path
from trainer.config.schema import GROUPS, NAMED_GROUPS
from trainer.data.snapshots import with_snapshots
from trainer.errors import ConfigError

_KEY = re.compile(r"(\+\+|\+|~)?[\w./@$-]+")


def words_of(settings: Mapping[str, Any]) -> list[str]:
    """Keys may be dotted or nested, and a group's value picks an option, as in "task": "tag"."""
    flat: dict[str, Any] = {}
    for key, value in with_snapshots(settings).items():
        if not isinstance(key, str) or not _KEY.fullmatch(key):
            raise ConfigError(f'{key!r} is not a key. Write settings as {{"optim.lr": 0.01}}.')
        for dotted, each in _keys_of_section(key, _plain_value(value, key)).items():
            if dotted in flat:
                raise ConfigError(f"{dotted} is given twice, dotted and nested. Remove one.")
            flat[dotted] = each
    for group in GROUPS:  # Another option's keys would not suit this name.
        if group not in NAMED_GROUPS and f"{group}.name" in flat:
            flat.setdefault(group, flat[f"{group}.name"])
    return [TypedWord.of(key, value) for key, value in flat.items()]


def _keys_of_section(key: str, value: Any) -> dict[str, Any]:
    """A section's keys, one by one. Anything deeper is a value, whose keys may be any text."""
    if not isinstance(value, dict) or "." in key:
        return {key: value}
    if not value:
        return {} if key in GROUPS else {key: value}
    if all(isinstance(name, str) and _KEY.fullmatch(f"{key}.{name}") for name in value):
        return {f"{key}.{name}": each for name, each in value.items()}
    return {key: value}


def _plain_value(value: Any, key: str) -> Any:
    """The value as a config file could hold it. Every value from Python passes through here."""
    if OmegaConf.is_config(value):
        value = escape(OmegaConf.to_container(value, resolve=True))
    if isinstance(value, Mapping):
        return {_plain_key(name): _plain_value(v, f"{key}.{name}") for name, v in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain_value(each, f"{key}.{index}") for index, each in enumerate(value)]
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, os.PathLike):
        return escape(os.fsdecode(value))
    if isinstance(value, str):
        return escape(str(value)) if "${" in value and is_path(value) else str(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):  # NumPy's numbers are among these.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if getattr(value, "shape", None) == ():
        return value.item()
    raise ConfigError(
        f"{key} is of type {type(value).__name__}, which a config cannot hold. Give text, numbers, "
        'lists or dicts, and name a class as {"_target_": "my_file.MyClass"}.'
    )


def _plain_key(name: Any) -> Any:
    return int(name) if isinstance(name, numbers.Integral) and not isinstance(name, bool) else name
