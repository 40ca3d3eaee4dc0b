"""Lays one set of values over another, leaving no stale keys behind."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from trainer.config.schema import GROUPS, Alternatives, KeptKeys, marked_with
from trainer.errors import ConfigError


def lay_over(values: dict[str, Any], layer: Mapping[str, Any], source: str) -> None:
    """Merges `layer` into `values`. `source` names the layer in messages."""
    for group in GROUPS:
        if isinstance(option := layer.get(group), str):
            raise ConfigError(
                f"{source} cannot pick an option as `{group}: {option}`. Put it at the top as "
                f"`defaults: [override /{group}: {option}]`."
            )
        renames = isinstance(option, Mapping) and "name" in option and group in values
        if renames and source.startswith("experiment/"):
            _drop_keys_of_other_name(values, group, layer[group]["name"])
    # A bare `train:` line leaves the section as it is.
    bare = [key for key, new in layer.items() if new is None and isinstance(values.get(key), dict)]
    _merge(values, {key: new for key, new in layer.items() if key not in bare})
    for section, alternatives in marked_with(Alternatives).items():
        given = layer.get(section)
        said = [
            key for key in alternatives if isinstance(given, Mapping) and given.get(key) is not None
        ]
        if len(said) == 2:
            first, second = (f"{section}.{key}" for key in alternatives)
            raise ConfigError(
                f"{source} sets both {first} and {second}. They say one thing: give one."
            )
        for key in alternatives if said else ():
            if key not in said and key in values[section]:
                values[section][key] = None


def carried_over(group: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a group's `old` values that still applies to its `new` option."""
    keys = marked_with(KeptKeys).get(group, ())
    # sched=constant has no warm-up and parallel=single no processes, and they must not gain any.
    if group == "sched" and not new.keys() & set(keys):
        return {}
    return {key: old[key] for key in keys if key in old and (group != "parallel" or key in new)}


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key, in which a number picks an item of a list."""
    holder, last = _holder(values, key)
    if isinstance(value, Mapping) and isinstance(holder, dict):
        _merge(holder, {last: value})
    else:
        holder[last] = value


def remove(values: dict[str, Any], key: str) -> None:
    holder, last = _holder(values, key)
    if isinstance(holder, dict) and last not in holder:
        raise ConfigError(f"~{key} removes nothing: there is no such setting.")
    del holder[last]


def _drop_keys_of_other_name(values: dict[str, Any], group: str, name: Any) -> None:
    if values[group].get("name") not in (name, "???"):
        values[group] = carried_over(group, values[group], {})


def _holder(values: dict[str, Any], key: str) -> tuple[Any, Any]:
    holder: Any = values
    *path, last = key.split(".")

    def index(part: str) -> str | int:
        if not isinstance(holder, list):
            return part
        if not part.isdecimal() or int(part) >= len(holder):
            raise ConfigError(
                f"Cannot set {key}: {part} is no position in a list of {len(holder)}."
            )
        return int(part)

    for part, following in pairwise([*path, last]):
        place = index(part)
        unset: tuple[Any, ...] = (None, "???") if following.isdecimal() else (None, "???", [])
        if isinstance(holder, dict) and holder.get(place) in unset:
            holder[place] = {}
        holder = holder[place]
        if not isinstance(holder, dict | list):
            raise ConfigError(f"Cannot set {key}: {part} is a single value, {holder!r}.")
    return holder, index(last)


def _merge(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, new in layer.items():
        old = values.get(key)
        if isinstance(new, Mapping) and isinstance(old, dict) and not _other_target(old, new):
            _merge(old, new)
        else:
            values[key] = copy.deepcopy(new)


def _other_target(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return "_target_" in old and new.get("_target_", old["_target_"]) != old["_target_"]
