"""Lets Hydra's sweepers, launchers and callbacks see the configs that the trainer composed."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig, open_dict

from trainer.config.files import ConfigFiles
from trainer.config.overrides import escape
from trainer.config.sweeps import SweepWords

# From the words that a sweeper chose, the name of that job's folder and its config.
Describe = Callable[[list[str]], tuple[str, Mapping[str, Any]]]


class Composed(ConfigLoaderImpl):
    """Hydra would compose by its own rules, which refuse some commands and misread others."""

    def __init__(self, words: SweepWords, config: DictConfig, describe: Describe | None) -> None:
        super().__init__(ConfigFiles(words.config_dirs).search_path())
        self.config, self._describe = config, describe

    def load_configuration(self, *_: Any, **__: Any) -> DictConfig:
        return copy.deepcopy(self.config)

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        assert self._describe
        name, values = self._describe(sweep_overrides)
        config = with_values(master_config, values)
        config.hydra.overrides.task = sweep_overrides
        config.hydra.sweep.subdir = name
        return config


def hydra_for(words: SweepWords, config: DictConfig, describe: Describe | None = None) -> Hydra:
    return Hydra("trainer", Composed(words, config, describe))


def with_values(config: DictConfig, values: Mapping[str, Any]) -> DictConfig:
    """A copy of Hydra's config, with one job's settings beside its `hydra` node."""
    config = copy.deepcopy(config)
    with open_dict(config):
        for key in [key for key in config if key != "hydra"]:
            del config[key]
        config.update(escape(dict(values)))
    return config


def completion_plugins() -> Mapping[str, list[Any]]:
    """Hydra's plugins for tab completion, by the name of their shell."""
    return Hydra.get_shell_to_plugin_map(ConfigFiles().loader)
