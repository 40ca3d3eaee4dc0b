"""The user's folders of config files, and the primary config among them."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.context import ConfigContext
from trainer.config.yaml_files import read_yaml
from trainer.errors import ConfigError, did_you_mean
from trainer.utils.files import user_path
from trainer.utils.instantiate import allow_local_imports

PACKAGED = "pkg://trainer.conf"


@dataclass(frozen=True)
class UserFolders:
    paths: list[Path]  # Of two files of one name, that in the earlier folder wins.
    primary: str | None  # The name of the user's own primary config.

    @classmethod
    def find(cls, context: ConfigContext) -> "UserFolders":
        paths = [_checked(folder, "--config-dir") for folder in reversed(context.config_dirs)]
        if context.config_path not in (None, PACKAGED):
            paths.insert(0, _checked(str(context.config_path), "--config-path"))
        name = (context.config_name or "config").removesuffix(".yaml")
        if not context.config_name and context.config_path in (None, PACKAGED):
            _refuse_unnamed_primary(paths)
            return cls(paths, None)
        file = next((path for each in paths if (path := each / f"{name}.yaml").is_file()), None)
        if file:
            return cls([*paths, *_search_path(file)], name)
        if name == "config" and context.config_path in (None, PACKAGED):
            return cls(paths, None)  # It is the name of the trainer's own.
        raise ConfigError(_no_such_primary(name, paths))


def _checked(text: str, flag: str) -> Path:
    """Refuses files that Hydra would pass over without a word."""
    folder = _folder(text.removeprefix("file://"), flag)
    if folder.is_file() and flag == "--config-path":
        raise ConfigError(
            f"--config-path takes a folder. Write --config-path {folder.parent} "
            f"--config-name {folder.stem}."
        )
    if not folder.is_dir():
        raise ConfigError(f"{flag} {text} is not a folder. Give the one with your YAML files.")
    for path in folder.glob("*/*"):
        if path.suffix.lower() in (".yml", ".yaml") and path.suffix != ".yaml":
            raise ConfigError(f"Hydra would not read {path}. Rename it to {path.stem}.yaml.")
    return folder.resolve()


def _folder(text: str, flag: str) -> Path:
    if not text.startswith("pkg://"):
        return user_path(text)
    allow_local_imports()
    try:
        return Path(str(files(text.removeprefix("pkg://").replace("/", ".")) / "_")).parent
    except (ImportError, TypeError, ValueError):
        raise ConfigError(f"{flag} {text} names no package that can be imported.") from None


def _refuse_unnamed_primary(folders: list[Path]) -> None:
    for folder in folders:
        if (folder / "config.yaml").exists():
            raise ConfigError(
                f"--config-dir would not read {folder / 'config.yaml'}. To start from it, use "
                "--config-path. Or move it to experiment/NAME.yaml and add experiment=NAME."
            )


def _search_path(primary: Path) -> list[Path]:
    """The folders in hydra.searchpath. The packaged one is searched in any case."""
    try:
        entries = OmegaConf.select(read_yaml(primary)[0], "hydra.searchpath") or []
        texts = [str(each) for each in entries] if OmegaConf.is_list(entries) else entries
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot resolve hydra.searchpath in {primary}: {reason}.") from None
    if not isinstance(texts, list):
        raise ConfigError(f"hydra.searchpath in {primary} must be a list of folders.")
    own = [text for text in texts if text.replace("trainer/conf", "trainer.conf") != PACKAGED]
    return [_checked(text, "hydra.searchpath") for text in own]


def _no_such_primary(name: str, folders: list[Path]) -> str:
    if not folders:
        return f"--config-name {name} needs its folder. Add --config-path FOLDER."
    there = [path for folder in folders for path in sorted(folder.iterdir())]
    for path in there:
        if name in (path.stem, path.name) and path.suffix.lower() in (".yml", ".yaml"):
            return f"Hydra would not read {path}. Rename it to {path.stem}.yaml."
    names = [path.stem for path in there if path.suffix == ".yaml"]
    choose = f"Give --config-name one of: {', '.join(names)}."
    advice = choose if names else "For a folder that holds only groups, use --config-dir."
    return f"{folders[0]} has no {name}.yaml.{did_you_mean(name, names)} {advice}"
