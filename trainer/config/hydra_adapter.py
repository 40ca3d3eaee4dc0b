"""Hydra picks a config's files and launches sweeps. Every use of its private names is here."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from trainer.config.overrides import escape
from trainer.config.schema import NAMED_GROUPS
from trainer.config.yaml_files import read_yaml
from trainer.errors import ConfigError, did_you_mean
from trainer.utils.files import user_path

USER = "user"
PLUGIN_GROUPS = ("hydra/launcher", "hydra/sweeper")


@dataclass(frozen=True)
class Layer:
    """One file's values, placed where they belong in the whole config."""

    name: str
    group: str  # The group whose option brought the file in. It is empty for config.yaml.
    values: dict[str, Any]
    from_user: bool


# Hydra takes a tenth of a second to choose, and the packaged files never change under a process.
_PACKAGED_CHOICES: dict[tuple[str, ...], tuple[list[Layer], dict[str, str]]] = {}


class ConfigFiles:
    """Finds the files that a choice of options stands for, the user's before the packaged."""

    def __init__(self, config_dirs: Sequence[str | Path] = ()) -> None:
        self.config_dirs = [_checked_folder(Path(folder)) for folder in config_dirs]
        self.loader = ConfigLoaderImpl(self.search_path())

    def search_path(self) -> ConfigSearchPath:
        """Hydra would put the user's folders last, where a packaged file of the same name wins."""
        SourcesRegistry.instance().register(UserFiles)
        path = create_config_search_path("pkg://trainer.conf")
        for folder in self.config_dirs:
            path.prepend(USER, f"{USER}://{folder}")
        return path

    def is_group(self, key: str) -> bool:
        return "." not in key and self.loader.repository.group_exists(key.partition("@")[0])

    def options(self, group: str) -> list[str]:
        return self.loader.get_group_options(group)

    def is_empty(self, name: str) -> bool:
        """Whether a file has neither values nor a defaults list."""
        loaded: Any = self.loader.repository.load_config(name)
        return not loaded.config and not loaded.defaults_list

    def choose(self, choices: Sequence[str]) -> tuple[list[Layer], dict[str, str]]:
        """The layers for words such as optim=radam, in order, and each group's option."""
        if self.config_dirs:
            return self._choose(choices)
        if (key := tuple(choices)) not in _PACKAGED_CHOICES:
            _PACKAGED_CHOICES[key] = self._choose(choices)
        return copy.deepcopy(_PACKAGED_CHOICES[key])

    def _choose(self, choices: Sequence[str]) -> tuple[list[Layer], dict[str, str]]:
        try:
            found = self.loader.compute_defaults_list("config", list(choices), RunMode.RUN)
        except MissingConfigException as error:
            raise ConfigError(self.explain_missing(error)) from None
        except ConfigError:
            raise
        except (HydraException, ValueError, RecursionError) as error:
            reason = str(error)
            if twice := re.match(r"Multiple values for (\w+)|(\w+) appears more than once", reason):
                group = twice[1] or twice[2]
                reason = f"{group} is picked twice. In a file, write `override /{group}: OPTION`."
            raise ConfigError(f"Cannot compose the config: {reason}") from None
        parents = {each.config_path: each.parent for each in found.defaults}
        layers = []
        for each in found.defaults:
            assert each.config_path is not None
            if each.config_path.startswith("hydra/"):
                continue
            loaded: Any = self.loader.repository.load_config(each.config_path)
            values: Any = OmegaConf.to_container(loaded.config)
            for key in reversed(each.package.split(".") if each.package else []):
                values = {key: values}
            top: Any = each.config_path
            while parents.get(top) not in (None, "config", "<root>"):
                top = parents[top]
            group = top.rpartition("/")[0].partition("/")[0]
            layers.append(Layer(f"{each.config_path}.yaml", group, values, loaded.provider == USER))
        return layers, {k: v for k, v in found.overrides.known_choices.items() if v is not None}

    def explain_missing(self, error: MissingConfigException) -> str:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        options = self.options(group) if group else []
        if not options:
            return f"A defaults list names {error.missing_cfg_file}, and there is no such file."
        message = f"{group} has no option {option!r}.{did_you_mean(option, options)}"
        message += f" Choose from: {', '.join(options)}."
        if group in PLUGIN_GROUPS:
            package = f"hydra-{option.partition('_')[0]}-{group.rpartition('/')[2]}"
            return f"{message} A plugin must be installed first, as in: pip install {package}"
        if group.startswith("hydra/"):
            return message
        if Path("conf", group, f"{option}.yaml").exists():
            return f"{message} To use conf/{group}/{option}.yaml, add --config-dir conf."
        if group in NAMED_GROUPS:
            return f"{message} Any other goes by name: {group}=custom {group}.name={option}."
        return f"{message} For your own, add --config-dir FOLDER with {group}/{option}.yaml in it."


class UserFiles(FileConfigSource):
    """A --config-dir, read however its files were saved."""

    @staticmethod
    def scheme() -> str:
        return USER

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        config, text = read_yaml(path)
        header = self._get_header_dict(text)
        if config_path.startswith("experiment/") and not header.get("package"):
            header["package"] = "_global_"  # An experiment can mean nothing else.
        return ConfigResult(self.provider, self.full_path(), config, header)


def _checked_folder(folder: Path) -> Path:
    """Refuses files that Hydra would pass over without a word."""
    folder = user_path(folder)
    if not folder.is_dir():
        raise ConfigError(f"--config-dir {folder} is not a folder. Give the one that holds optim/.")
    if (folder / "config.yaml").exists():
        raise ConfigError(
            f"{folder / 'config.yaml'} would replace the trainer's own. Move it to "
            f"{folder / 'experiment' / 'NAME.yaml'} and add experiment=NAME."
        )
    for path in folder.glob("*/*"):
        if path.suffix.lower() in (".yml", ".yaml") and path.suffix != ".yaml":
            raise ConfigError(f"Hydra would not read {path}. Rename it to {path.stem}.yaml.")
    return folder.resolve()


# From the words that a sweeper chose, the name of that job's folder and its config.
Describe = Callable[[list[str]], tuple[str, Mapping[str, Any]]]


class SweepConfigLoader(ConfigLoaderImpl):
    """Hands Hydra the trainer's configs: its own rules refuse some commands and misread others."""

    def __init__(
        self, config_dirs: Sequence[str], config: DictConfig, describe: Describe | None
    ) -> None:
        super().__init__(ConfigFiles(config_dirs).search_path())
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


def hydra_for(
    config_dirs: Sequence[str], config: DictConfig, describe: Describe | None = None
) -> Hydra:
    return Hydra("trainer", SweepConfigLoader(config_dirs, config, describe))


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
