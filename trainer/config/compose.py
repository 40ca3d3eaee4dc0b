"""Turns a command line into a checked Config: defaults, then files or a saved run, then words."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config.hydra_adapter import PLUGIN_GROUPS, ConfigFiles, Layer
from trainer.config.interpolation import import_first, resolve, task_name
from trainer.config.layers import assign, carried_over, lay_over, remove
from trainer.config.overrides import Override
from trainer.config.roles import OlderRuns, Role, TaskDeclaration
from trainer.config.schema import (
    GROUPS,
    NAMED_GROUPS,
    Alternatives,
    Config,
    OnlyWith,
    flatten,
    keys_with,
    marked_with,
    read_config,
)
from trainer.errors import ConfigError, did_you_mean
from trainer.utils.console import log, logging_from

_RUN_PATHS = keys_with(Role.NAME | Role.PATH)


def compose(
    words: Sequence[str],
    config_dirs: Sequence[str | Path] = (),
    saved: Mapping[str, Any] | None = None,
    task: TaskDeclaration | None = None,
) -> Config:
    """The config for `words`, on top of the defaults or of a run's `saved` config.

    `task` is the declaration of a task that was given as an object, and so has no name here.
    """
    return read_config(compose_values(words, config_dirs, saved, task=task))


def compose_values(
    words: Sequence[str],
    config_dirs: Sequence[str | Path] = (),
    saved: Mapping[str, Any] | None = None,
    resolved: bool = True,
    task: TaskDeclaration | None = None,
) -> dict[str, Any]:
    """As `compose`, but as plain values that are not checked yet."""
    files = ConfigFiles(config_dirs)
    overrides = [Override.parse(word) for word in words]
    _refuse_hydra_settings(overrides)
    choices = group_choices(overrides, files, saved)
    layers, options = files.choose(list(choices.values()))
    layers = _without_stale_keys(layers, options, choices, files)

    values: dict[str, Any] = {}
    if saved is None:
        for layer in layers:
            lay_over(values, layer.values, layer.name)
    else:
        _, defaults = files.choose([])
        picked = choices.keys() | {g for g in options if options[g] != defaults.get(g)}
        values = _over_saved(saved, layers, picked)
    values.pop("hydra", None)
    settings = [each for each in overrides if not files.is_group(each.key)]
    if saved is not None:  # A repeated command's ~key finds its key gone, which is no mistake.
        present = {
            key.rsplit(".", n)[0] for key in flatten(values) for n in range(key.count(".") + 1)
        }
        settings = [each for each in settings if each.sign != "~" or each.key in present]
    outline = _without_task_words(values, settings)
    import_first(outline)
    task = task or TaskDeclaration.of_section({"name": task_name(outline)})
    if saved is None:
        _drop_shipped_defaults(values, layers, task)
    _apply(values, settings, task)
    return resolve(values, task) if resolved else values


def run_keys(words: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> dict[str, Any]:
    """`resume` and `run_dir`, which say what saved config the rest is composed on."""
    files = ConfigFiles(config_dirs)
    overrides = [Override.parse(word) for word in words]
    _refuse_hydra_settings(overrides)
    values: dict[str, Any] = {}
    for layer in files.choose(list(group_choices(overrides, files, None).values()))[0]:
        values |= layer.values
    _apply(values, [each for each in overrides if each.key in _RUN_PATHS], TaskDeclaration())
    if empty := [key for key in _RUN_PATHS if values.get(key) == ""]:
        raise ConfigError(f"{empty[0]} is empty, as from an unset variable. Give a folder or null.")
    if any("${" in str(values.get(key)) for key in _RUN_PATHS):
        values = compose_values(words, config_dirs)
    return {key: values.get(key) and str(values[key]) for key in ("resume", "run_dir")}


def sweep_settings(words: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> dict[str, Any]:
    """What the chosen files, such as an experiment, say to Hydra itself."""
    files = ConfigFiles(config_dirs)
    choices = group_choices([Override.parse(word) for word in words], files, None)
    if not config_dirs and "experiment" not in choices:
        return {}
    layers, options = files.choose(list(choices.values()))
    found = {key: options[key] for key in PLUGIN_GROUPS if options[key] != "basic"}
    for layer in (layer for layer in layers if layer.group):
        found |= flatten({"hydra": layer.values.get("hydra") or {}})
    return found


def keys_set_by_user(words: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> set[str]:
    """The keys on the command line and in the user's own files."""
    files = ConfigFiles(config_dirs)
    overrides = [Override.parse(word) for word in words]
    keys = {key for each in overrides for key in each.keys_set()}
    if config_dirs:
        layers, _ = files.choose(list(group_choices(overrides, files, None).values()))
        keys.update(key for layer in layers if layer.from_user for key in flatten(layer.values))
    return keys


def empty_experiments(words: Sequence[str], config_dirs: Sequence[str | Path] = ()) -> list[str]:
    """The chosen experiment files that set nothing and bring in no other file."""
    if not config_dirs:
        return []
    files = ConfigFiles(config_dirs)
    choices = group_choices([Override.parse(word) for word in words], files, None)
    layers, _ = files.choose(list(choices.values()))
    chosen = [layer.name for layer in layers if layer.group == "experiment" and not layer.values]
    return [name for name in chosen if files.is_empty(name)]


def group_choices(
    overrides: Sequence[Override], files: ConfigFiles, saved: Mapping[str, Any] | None
) -> dict[str, str]:
    """The words that pick an option, by group."""
    choices = {}
    for each in overrides:
        if files.is_group(each.key):
            listed = each.key in (*GROUPS, "experiment")
            if each.key in GROUPS and (each.sign == "~" or each.text in ("", "null")):
                raise ConfigError(f"{each.key} needs one of: {', '.join(files.options(each.key))}.")
            if each.sign == "~" or each.text == "null":
                choices[each.key] = f"~{each.key}" if not listed else ""
                continue
            option = each.value()
            names = option if isinstance(option, list) else [option]
            quoted = ",".join(repr(str(name).removesuffix(".yaml")) for name in names)
            text = f"[{quoted}]" if isinstance(option, list) else quoted
            choices[each.key] = f"{'' if listed else '+'}{each.key}={text}"
    # A new name alone means a new class, which the default option's keys would not suit.
    for each in overrides:
        group, _, key = each.key.partition(".")
        renames = group in NAMED_GROUPS and key == "name"
        if renames and (saved is None or saved[group].get("name") != each.text):
            choices.setdefault(group, f"{group}=custom")
    return {group: word for group, word in choices.items() if word}


def _without_stale_keys(
    layers: list[Layer], options: dict[str, str], choices: dict[str, str], files: ConfigFiles
) -> list[Layer]:
    """Drops what an experiment says about an option that the command line has replaced."""
    swappable = [group for group in choices if group in GROUPS and group != "task"]
    if "experiment" not in options or not swappable:
        return layers
    _, intended = files.choose([word for key, word in choices.items() if key not in swappable])
    for group in (group for group in swappable if intended[group] != options[group]):
        new = {
            k: v for each in layers if each.group == group for k, v in each.values[group].items()
        }
        for layer in layers:
            old = layer.values.get(group)
            if layer.group == "experiment" and isinstance(old, dict):
                layer.values[group] = kept = carried_over(group, old, new)
                if dropped := ", ".join(f"{group}.{key}" for key in old if key not in kept):
                    log.info("%s=%s replaces the experiment's %s.", group, options[group], dropped)
    return layers


def _over_saved(saved: Mapping[str, Any], layers: list[Layer], picked: set[str]) -> dict[str, Any]:
    """The saved config, with the options that this command picks in place of its own."""
    values: dict[str, Any] = {}
    for layer in layers:
        if not layer.group:  # These are the defaults of settings that are newer than the run.
            lay_over(values, layer.values, layer.name)
    for key, mark in marked_with(OlderRuns).items():
        readers = marked_with(OnlyWith).get(key)
        if readers is None or saved.get(key.partition(".")[0], {}).get("name") in readers:
            assign(values, key, mark.value)
    lay_over(values, saved, "The saved config")
    for key in keys_with(Role.LAUNCH_ONLY):
        assign(values, key, None)

    for group in dict.fromkeys(layer.group for layer in layers if layer.group in picked):
        own = [layer for layer in layers if layer.group == group]
        new: dict[str, Any] = {}
        for layer in own:
            lay_over(new, layer.values, layer.name)
        if group in GROUPS:
            old, option = values[group], new.get(group, {})
            same = all(old.get(key) == option[key] for key in ("name", "mode") if key in option)
            if same and not any(layer.from_user for layer in own):
                continue  # Naming the run's own option again resets nothing.
            values[group] = {}
            lay_over(new, {group: carried_over(group, old, option)}, "The saved config")
        lay_over(values, new, own[-1].name)
    return values


def _drop_shipped_defaults(
    values: dict[str, Any], layers: list[Layer], task: TaskDeclaration
) -> None:
    """A subclass keeps its own default where the shipped YAML has gained a key of the same name."""
    given = [key for layer in layers if layer.from_user for key in flatten(layer.values)]
    for name in task.taken_over:
        if not any(f"{key}.".startswith(f"task.{name}.") for key in given):
            values["task"].pop(name, None)


def _without_task_words(values: dict[str, Any], settings: Sequence[Override]) -> dict[str, Any]:
    """The task's own words stay unread, because its declaration says how to read them."""
    values = copy.deepcopy(values)
    others = [each for each in settings if not re.match(r"task\.(?!name$)", each.key)]
    with logging_from(logging.ERROR):  # The words are applied again, and any warning comes then.
        _apply(values, others, TaskDeclaration())
    # What they refer to still counts.
    return values | {"_unread_": [each.text for each in settings if each not in others]}


def _apply(values: dict[str, Any], overrides: Sequence[Override], task: TaskDeclaration) -> None:
    names = [*_RUN_PATHS, *(f"task.{key}" for key in task.having(Role.NAME | Role.PATH))]
    given = {key for each in overrides for key in each.keys_set()}
    alternatives: dict[str, Any] = {}
    # A validation file replaces the held-out part that an earlier layer asked for.
    earlier = flatten(values).keys() - given if "task.val" in names else set()
    for key in given:
        if task.outside_mix(key) == "task.val" and f"{key}_fraction" in earlier:
            assign(values, f"{key}_fraction", None)
    # A node goes before its keys, since a new _target_ replaces what the node held.
    for each in sorted(overrides, key=lambda each: each.key.removesuffix("._target_").count(".")):
        section, _, key = each.key.partition(".")
        if each.sign == "~":
            remove(values, each.key)
        elif task.outside_mix(each.key) in names:
            assign(values, each.key, each.name(several=section == "task"))
        elif each.key == "notes" and not each.text.startswith(("[", "{")) and "," in each.text:
            assign(values, each.key, each.name(several=False))  # It is a sentence, and no sweep.
        elif key in marked_with(Alternatives).get(section, ()):
            alternatives.setdefault(section, {})[key] = each.value()
        elif each.key.endswith("._target_"):
            assign(values, each.key.removesuffix("._target_"), {"_target_": each.value()})
        else:
            if section == "callbacks" and key and "." not in key and each.value() is None:
                _warn_if_no_such_callback(key, values.get("callbacks") or {})
            assign(values, each.key, each.value())
    lay_over(values, alternatives, "The command line")


def _warn_if_no_such_callback(name: str, callbacks: Mapping[str, Any]) -> None:
    if name not in callbacks:
        hint = did_you_mean(name, callbacks, "callbacks.")
        log.warning("callbacks.%s=null has no effect: there is no such callback.%s", name, hint)


def _refuse_hydra_settings(overrides: Sequence[Override]) -> None:
    for each in overrides:
        if each.key in ("hydra.run.dir", "hydra.sweep.dir"):
            raise ConfigError(f"{each.key} has no effect here. Use run_dir={each.text}.")
        if each.key == "hydra.searchpath":
            raise ConfigError("hydra.searchpath has no effect here. Use --config-dir FOLDER.")
        if each.key.startswith(("hydra.", "hydra/")):
            raise ConfigError(f"{each.key} takes effect only in a sweep. Add -m, or remove it.")
