"""Divides a sweep's words: Hydra's own settings, the values to sweep over, and the rest."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainer.config.axes import MOST_JOBS, Axis, readable_by_hydra
from trainer.config.compose import group_choices, sweep_settings
from trainer.config.hydra_adapter import ConfigFiles
from trainer.config.interpolation import register_resolvers
from trainer.config.overrides import Override
from trainer.config.roles import TaskDeclaration
from trainer.config.schema import flatten
from trainer.errors import ConfigError

Point = dict[str, str]  # One job's value for each swept key, as Hydra writes it.

# Hydra's settings for what the trainer does itself.
_REPLACED = {
    "run": "Use run_dir.",
    "sweep": "Use run_dir, in which each job's folder is named after its values.",
    "job.config": "Each job's folder is named after its values.",
    "searchpath": "Use --config-dir FOLDER.",
    "job.chdir": "Jobs run in the working directory.",
    "output_subdir": "Each job's folder has its config.yaml.",
    "verbose": "Each job's folder has its train.log.",
    "help": "Remove it.",
    "hydra_help": "Remove it.",
}


@dataclass(frozen=True)
class SweepWords:
    config_dirs: tuple[str, ...]
    words: list[str]  # All but Hydra's own, in order.
    axes: dict[str, Axis]
    composing: list[str]  # The words that Hydra composes its own config from.
    hydra: DictConfig  # That config. Its `hydra` node holds the launcher and the sweeper.

    @classmethod
    def read(cls, given: Sequence[str], config_dirs: Sequence[str] = ()) -> "SweepWords":
        files = ConfigFiles(config_dirs)
        for_hydra, words = _divide(given)
        fixed = [word for word in words if not Axis.read(Override.parse(word), files.loader)]
        in_files = sweep_settings(fixed, config_dirs)
        _refuse_replaced(in_files | {each.key: each.text for each in for_hydra})
        choices = group_choices([Override.parse(word) for word in fixed], files, None)
        composing = [*choices.values(), *map(readable_by_hydra, for_hydra)]
        config = _compose(files, composing)

        words, axes = _last_wins([*_take_params(config), *words], files)
        sweep = cls(tuple(config_dirs), words, axes, composing, config)
        if "experiment" in axes:
            sweep._refuse_settings_by_experiment(in_files)
        return sweep

    @property
    def fixed(self) -> list[str]:
        return [word for word in self.words if Override.parse(word).key not in self.axes]

    @property
    def is_grid(self) -> bool:
        """Whether every job is known beforehand. A sweeper plugin chooses them as it goes."""
        return str(self.hydra.hydra.sweeper._target_).endswith(".BasicSweeper")

    def hydra_values(self) -> dict[str, Any]:
        """Hydra's own settings. Some of their interpolations can be resolved only inside a job."""
        node: Any = OmegaConf.to_container(self.hydra.hydra, enum_to_str=True)
        return {key: value for key, value in node.items() if not _replacement(f"hydra.{key}")}

    def points(self) -> Iterator[Point]:
        """Every job of a grid. For a sweeper plugin, enough jobs to try each value once."""
        values = {key: list(axis.values) for key, axis in self.axes.items()}
        if not self.is_grid:
            for n in range(max(map(len, values.values()), default=1)):
                yield {key: each[n % len(each)] for key, each in values.items()}
            return
        if interval := next((axis for axis in self.axes.values() if axis.is_interval), None):
            raise ConfigError(
                f"{interval.for_hydra} needs a sweeper that draws values, such as "
                f"hydra/sweeper=optuna. Or list them, as in {interval.key}=a,b,c."
            )
        if (count := math.prod(map(len, values.values()))) > MOST_JOBS:
            raise ConfigError(
                f"This sweep has {count:,} jobs, and the limit is {MOST_JOBS:,}. Give fewer values."
            )
        for combination in itertools.product(*values.values()):
            yield dict(zip(values, combination, strict=True))

    def words_at(self, point: Point) -> list[str]:
        """The single command that one job equals."""
        words = {key: f"{key}={text}" for key, text in point.items()}
        for key in words.keys() & self.axes.keys():
            words[key] = f"{key}={self.axes[key].values.get(point[key], point[key])}"
        keys = [Override.parse(word).key for word in self.words]
        own = [word for key, word in words.items() if key not in keys]  # A plugin chose these.
        return own + [
            words[key] if key in self.axes else word
            for key, word in zip(keys, self.words, strict=True)
        ]

    def _refuse_settings_by_experiment(self, in_force: Mapping[str, Any]) -> None:
        for name in self.axes["experiment"].values.values():
            if sweep_settings([*self.fixed, f"experiment={name}"], self.config_dirs) != in_force:
                raise ConfigError(
                    f"experiment={name} has settings for Hydra, which cannot differ from job to "
                    "job. Give them on the command line, or sweep that experiment alone."
                )


def asks_for_sweep(given: Sequence[str], config_dirs: Sequence[str]) -> bool:
    """Whether hydra.mode, as a word or in an experiment, stands for -m."""
    for_hydra, words = _divide(given)
    modes = [each.text for each in for_hydra if each.key == "hydra.mode"]
    if not modes and (config_dirs or any("experiment=" in word for word in words)):
        loader = ConfigFiles(config_dirs).loader
        fixed = [word for word in words if not Axis.read(Override.parse(word), loader)]
        modes = [sweep_settings(fixed, config_dirs).get("hydra.mode", "")]
    return modes[-1:] == ["MULTIRUN"]


def _divide(given: Sequence[str]) -> tuple[list[Override], list[str]]:
    for_hydra, words = [], []
    for word in given:
        if (override := Override.parse(word)).key.startswith(("hydra.", "hydra/")):
            for_hydra.append(override)
        else:
            words.append(word)
    return for_hydra, words


def _refuse_replaced(settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if (fix := _replacement(key)) and (key, str(value).lower()) != ("hydra.job.chdir", "false"):
            raise ConfigError(f"{key} has no effect here. {fix}")


def _replacement(key: str) -> str | None:
    fixes = (fix for name, fix in _REPLACED.items() if f"{key}.".startswith(f"hydra.{name}."))
    return next(fixes, None)


def _compose(files: ConfigFiles, words: list[str]) -> DictConfig:
    register_resolvers(TaskDeclaration())
    try:
        return files.loader.load_configuration("config", words, RunMode.MULTIRUN)
    except MissingConfigException as error:
        raise ConfigError(files.explain_missing(error)) from None
    except HydraException as error:
        reasons = [str(each) for each in (error, error.__cause__) if each and str(each)]
        lines = [line for reason in reasons for line in reason.splitlines() if line[:1].strip()]
        raise ConfigError(f"Hydra refuses its settings: {'. '.join(lines)}") from None


def _take_params(config: DictConfig) -> list[str]:
    """hydra.sweeper.params as words, so that they are read and checked like the command's own."""
    sweeper = config.hydra.sweeper
    try:
        params: Any = OmegaConf.to_container(sweeper.get("params") or OmegaConf.create())
    except OmegaConfBaseException as error:
        raise ConfigError(f"Cannot read hydra.sweeper.params: {error}") from None
    if not params or not isinstance(params, dict) or flatten(params) != params:
        return []  # They are in a plugin's own format.
    with open_dict(sweeper):
        sweeper.params = {}
    return [f"{key}={'null' if value is None else value}" for key, value in params.items()]


def _last_wins(given: list[str], files: ConfigFiles) -> tuple[list[str], dict[str, Axis]]:
    words: list[tuple[str, str]] = []
    axes: dict[str, Axis] = {}
    for word in given:
        override = Override.parse(word)
        axis = Axis.read(override, files.loader)
        if axes.pop(override.key, None) or axis:
            words = [each for each in words if each[0] != override.key]
        words.append((override.key, word))
        if axis:
            axes[axis.key] = axis
    return [word for _, word in words], axes
