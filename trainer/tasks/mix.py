"""Reads and checks `task.mix`: the sources of a mixture, each with its weight and its settings."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trainer.data.cache import digest
from trainer.errors import ConfigError, TrainerError, did_you_mean
from trainer.utils.validation import NotNegative, annotation_of, coerce, parameters_of

DATA_KEYS = ("train", "val", "val_fraction")
_EXAMPLE = "task.mix.NAME.train=FILE task.mix.NAME.weight=1"


@dataclass(frozen=True)
class MixSource:
    name: str
    weight: float
    settings: dict[str, Any]  # They replace the task's settings of the same names.

    @property
    def section(self) -> str:
        return f"task.mix.{self.name}"

    def data(self, val_fraction: float | None) -> dict[str, Any]:
        """Its `DATA_KEYS`. The task's `val_fraction` applies if it names no validation itself."""
        inherited = None if self.settings.get("val") is not None else val_fraction
        given = {key: self.settings.get(key) for key in DATA_KEYS}
        return given if given["val_fraction"] is not None else given | {"val_fraction": inherited}


@contextmanager
def errors_naming(section: str) -> Iterator[None]:
    """The readers' messages speak of task.KEY, which a source has as a key of its own."""
    try:
        yield
    except TrainerError as error:
        if f"{section}." not in str(error):
            error.args = (f"In {section}, whose keys replace the task's: {error}",)
        raise


def read_mix(
    mix: Mapping[str, Any], task: type, train: Any, own_keys: Mapping[str, Any] | None = None
) -> dict[str, MixSource]:
    """The sources, in the order of their names. `train` is the task's own setting.

    Their settings are checked as those of `task`. `own_keys` are further ones, with their types.
    """
    if train is not None:
        raise ConfigError("task.mix takes the place of task.train. Set task.train=null.")
    types = _setting_types(task) | {"weight": NotNegative, **(own_keys or {})}
    named = {str(name): node for name, node in mix.items() if node is not None}
    sources = {name: _read_source(name, named[name], types) for name in sorted(named)}
    if not any(source.weight for source in sources.values()):
        raise ConfigError(f"task.mix needs a source with a weight above 0, as in {_EXAMPLE}")
    _refuse_idle_fraction(sources)
    return sources


def _refuse_idle_fraction(sources: Mapping[str, MixSource]) -> None:
    for source in sources.values():
        if None not in (source.settings.get("val"), source.settings.get("val_fraction")):
            raise ConfigError(
                f"{source.section}.val_fraction has no effect with {source.section}.val. "
                "Set one of them to null."
            )


def refuse_overridden(key: str, sources: Mapping[str, MixSource]) -> None:
    """For a setting that the user has given to the whole task."""
    own = ("val", "val_fraction") if key == "val_fraction" else (key,)

    def has_its_own(settings: Mapping[str, Any]) -> bool:
        return key in settings if len(own) == 1 else any(settings.get(k) is not None for k in own)

    if all(has_its_own(source.settings) for source in sources.values()):
        raise ConfigError(
            f"task.{key} has no effect, as every source of task.mix has its own {' or '.join(own)}."
            " Remove it."
        )


def unfit_key(source: MixSource, key: str) -> ConfigError:
    return ConfigError(
        f"{source.section}.{key} cannot differ between sources. Give it as task.{key}."
    )


def joined_fingerprint(of_sources: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Each source's training data comes first, so that a refused resume names the source."""
    own = {f"training data of {name}": each["training data"] for name, each in of_sources.items()}
    return own | {
        what: digest({name: each[what] for name, each in of_sources.items()})
        for what in ("training data", "validation data")
    }


def _read_source(name: str, node: Any, types: Mapping[str, Any]) -> MixSource:
    section = f"task.mix.{name}"
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(f"A source's name has only letters, digits, _ and -, unlike {name!r}.")
    if not isinstance(node, Mapping):
        raise ConfigError(f"{section} is a source, not a value. Set its keys, as in {_EXAMPLE}")
    for key in node.keys() - types.keys():
        hint = did_you_mean(str(key), types, f"{section}.")
        raise ConfigError(
            f"Unknown setting {section}.{key}.{hint} A source has train, weight, val or "
            "val_fraction, and the keys that say how its files are read."
        )
    for key in ("train", "weight"):
        if node.get(key) is None:
            raise ConfigError(f"{section} needs {key}. Add {section}.{key}=...")
    settings = {key: coerce(value, types[key], f"{section}.{key}") for key, value in node.items()}
    return MixSource(name, settings.pop("weight"), settings)


def _setting_types(task: type) -> dict[str, Any]:
    owners = [each for each in task.__mro__ if inspect.isfunction(vars(each).get("__init__"))]
    return {
        name: annotation_of(owner, parameter)
        for owner in reversed(owners)
        for name, parameter in parameters_of(owner).items()
    }
