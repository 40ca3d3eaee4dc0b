"""A command's words, sorted into those that pick files and those that set keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config.context import ConfigContext, ContextOrDirs
from trainer.config.hydra_adapter import PLUGIN_GROUPS, Chosen, ConfigFiles, Layer
from trainer.config.hydra_settings import is_hydra_key, refuse_in_single_run, with_run_dir
from trainer.config.layers import carried_over
from trainer.config.overrides import Override
from trainer.config.references import overlap, references
from trainer.config.schema import GROUPS, NAMED_GROUPS, flatten, is_setting
from trainer.errors import ConfigError
from trainer.utils.console import log

# These options of Hydra's own groups ask for nothing.
_USUAL = (None, "basic", "default", "none", "disabled")


@dataclass(frozen=True)
class Command:
    context: ConfigContext
    files: ConfigFiles
    overrides: list[Override]
    choices: dict[str, Override]  # By group, the word that picks an option, in Hydra's grammar.
    settings: list[Override]

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        context: ContextOrDirs,
        saved: Mapping[str, Any] | None = None,
        files: ConfigFiles | None = None,
    ) -> "Command":
        """`files` are those of the context, if they have been read already."""
        files = files or ConfigFiles(context)
        overrides = [Override.parse(word) for word in with_run_dir(words, is_sweep=False)]
        of_hydra = {each.key: each.text for each in overrides if is_hydra_key(each.key)}
        refuse_in_single_run(of_hydra, "The command")
        choices, settings = {}, []
        for each in overrides:
            if files.is_group(each.key) and not each.text.startswith("{"):
                choices[each.key] = _as_choice(each, files)
            else:
                settings.append(each)
        if files.primary and ("resume", "auto") in [(each.key, each.text) for each in settings]:
            saved = None  # The command describes the whole run, as it did at the start.
        # A new name alone means a new class, which the default option's keys would not suit.
        for each in settings:
            group, _, key = each.key.partition(".")
            renames = group in NAMED_GROUPS and key == "name"
            if renames and (saved is None or saved[group].get("name") != each.text):
                choices.setdefault(group, Override("", group, "custom"))
        return cls(ConfigContext.of(context), files, overrides, choices, settings)

    def last_word(self, key: str) -> str | None:
        return next((each.text for each in reversed(self.settings) if each.key == key), None)

    def choose(self, skip_missing: bool = False) -> Chosen:
        return self.files.choose(list(self.choices.values()), skip_missing)

    def choose_without_stale_keys(self, skip_missing: bool = False) -> Chosen:
        """Drops what an experiment says about an option that the command line has replaced."""
        chosen = self.choose(skip_missing)
        swappable = [group for group in self.choices if group in GROUPS and group != "task"]
        if not chosen.options.get("experiment") or not swappable:
            return chosen
        others = [each for key, each in self.choices.items() if key not in swappable]
        intended = self.files.choose(others, skip_missing=True).options
        for group in swappable:
            if intended.get(group) not in (option := chosen.options[group], "???"):
                _drop_keys_of_experiment(chosen.layers, group, option)
        return chosen

    def hydra_settings(self) -> dict[str, Any]:
        """What the user's files, such as an experiment, say to Hydra itself."""
        if not self.context.has_files:
            return {}
        chosen = self.choose(skip_missing=True)
        groups = [key for key in chosen.options if key.startswith("hydra/")]
        groups = [key for key in groups if self.files.primary or key in PLUGIN_GROUPS]
        found = {key: chosen.options[key] for key in groups if chosen.options[key] not in _USUAL}
        for layer in (layer for layer in chosen.layers if layer.from_user):
            found |= flatten({"hydra": layer.values.get("hydra") or {}})
        return found

    def keys_set_by_user(self) -> set[str]:
        """The keys on the command line and in the user's own files."""
        keys = {key for each in self.overrides for key in each.keys_set()}
        layers = self.choose(skip_missing=True).layers if self.context.has_files else []
        return keys | {key for layer in layers if layer.from_user for key in flatten(layer.values)}

    def unused_keys(self) -> list[str]:
        """The values in a project's own sections that none of its files or words refers to.

        One that is built from others, as a path may be, is not a choice that gets lost.
        """
        layers = self.choose(skip_missing=True).layers if self.files.primary else []
        used = references([each.text for each in self.settings])
        used = used.union(*(references(layer.values) for layer in layers))
        own = [
            key
            for layer in layers
            for key, value in flatten(layer.values).items()
            if value is not None and "${" not in str(value)
            if not is_setting(key.partition(".")[0]) and not is_hydra_key(key)
        ]
        paths = {key: tuple(key.split(".")) for key in own}
        return [key for key in paths if not any(overlap(paths[key], each) for each in used)]

    def empty_files(self) -> list[str]:
        """The primary config and experiments, if they set nothing and bring in no other file."""
        layers = self.choose(skip_missing=True).layers if self.context.has_files else []
        names = [e.name for e in layers if e.group in ("", "experiment") and not e.values]
        return [name for name in names if self.files.is_empty(name)]


def _as_choice(word: Override, files: ConfigFiles) -> Override:
    if word.key in GROUPS and (word.sign == "~" or word.text in ("", "null")):
        raise ConfigError(f"{word.key} needs one of: {', '.join(files.options(word.key))}.")
    if word.sign == "~" or word.text == "null":
        return Override("~", word.key, "")
    option = word.value()
    names = option if isinstance(option, list) else [option]
    quoted = ",".join(repr(str(name).removesuffix(".yaml")) for name in names)
    return Override(word.sign, word.key, f"[{quoted}]" if isinstance(option, list) else quoted)


def _drop_keys_of_experiment(layers: list[Layer], group: str, option: str) -> None:
    own = [layer.values.get(group) or {} for layer in layers if layer.group == group]
    new = {key: value for values in own for key, value in values.items()}
    for layer in layers:
        old = layer.values.get(group)
        if layer.group == "experiment" and isinstance(old, dict):
            layer.values[group] = kept = carried_over(group, old, new)
            if dropped := ", ".join(f"{group}.{key}" for key in old if key not in kept):
                log.info("%s=%s replaces the experiment's %s.", group, option, dropped)
