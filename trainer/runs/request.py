"""What a training command asks for: its config, and the run that it continues, if any."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.compose import compose, run_keys, sweep_settings
from trainer.config.overrides import escape
from trainer.config.roles import TaskDeclaration
from trainer.config.schema import NAMED_GROUPS, Config
from trainer.config.yaml_files import read_values
from trainer.errors import CheckpointError, ConfigError, TrainerError
from trainer.runs.folder import RunFolder
from trainer.utils.files import refuse_url, user_path

if TYPE_CHECKING:
    from trainer.checkpoint.format import Checkpoint


@dataclass(frozen=True)
class RunRequest:
    config: Config
    origin: Path | None  # The run or checkpoint to continue.
    config_dirs: tuple[str, ...] = ()
    in_sweep: bool = False
    words: tuple[str, ...] = ()

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        config_dirs: Sequence[str | Path] = (),
        in_sweep: bool = False,
        task: TaskDeclaration | None = None,
    ) -> "RunRequest":
        keys = run_keys(words, config_dirs)
        if not in_sweep and (unused := sweep_settings(words, config_dirs)):
            raise ConfigError(
                f"The experiment sets {next(iter(unused))}, which takes effect only in a sweep. "
                "Run it with `trainer -m`, or remove that setting."
            )
        for key, value in keys.items():
            refuse_url(value, key)
        origin = _origin(keys["resume"], keys["run_dir"])
        config = compose(words, config_dirs, saved_config(origin) if origin else None, task)
        refuse_url(config.init_from, "init_from")
        folders = tuple(map(str, config_dirs))
        return cls(replace(config, **keys), origin, folders, in_sweep, tuple(words))


def saved_config(run: Path) -> dict[str, Any]:
    """The config in force in a run, or the one that a checkpoint was saved with."""
    if RunFolder(run).config.is_file():
        try:
            values = read_values(RunFolder(run).config)
        except TrainerError as error:
            raise ConfigError(f"{error} Fix it, or remove it to use the checkpoint's.") from None
        if all(isinstance(values.get(group), dict) for group in NAMED_GROUPS):
            return values
    from trainer.checkpoint.locate import find_checkpoint

    return config_of_checkpoint(find_checkpoint(run, "last"))


def config_of_checkpoint(checkpoint: "Checkpoint") -> dict[str, Any]:
    if "run" not in checkpoint.parts:
        raise CheckpointError(
            f"{checkpoint.path} was saved by a loop of your own and has no config. "
            "Read it with CheckpointStore, or use it with init_from."
        )
    return dict(escape(checkpoint.read("run")["config"]))


def config_in(folder: RunFolder) -> dict[str, Any] | None:
    """The plain values of a run's config.yaml; `None` if it cannot be read."""
    try:
        return read_values(folder.config, resolve=True)
    except TrainerError:
        return None


def _origin(resume: str | None, run_dir: str | None) -> Path | None:
    if resume == "auto":
        if not run_dir:
            raise ConfigError("resume=auto needs a folder to look in. Add run_dir=...")
        folder = RunFolder(user_path(run_dir))
        saved = [*folder.checkpoints.glob("step-*"), *folder.checkpoints.glob(".replaced-*")]
        return folder.path if saved else None
    if not resume:
        return None
    path = user_path(resume)
    if not path.is_dir():
        raise CheckpointError(
            f"resume={resume} is not a folder. Give a run's folder or one of its checkpoints, "
            "or use run_dir=FOLDER resume=auto."
        )
    is_checkpoints = path.name == "checkpoints" and RunFolder(path.parent).config.is_file()
    return path.parent if is_checkpoints else path
