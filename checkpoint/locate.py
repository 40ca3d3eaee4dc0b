"""Finds the checkpoint that a user means, without changing anything on disk."""

import re
from pathlib import Path

from trainer.checkpoint.format import MANIFEST, Checkpoint, list_checkpoints
from trainer.errors import CheckpointError, DamagedCheckpoint
from trainer.utils.console import log
from trainer.utils.files import user_path


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is meant as one checkpoint, be it whole or damaged."""
    has_such_a_name = re.fullmatch(r"(damaged-)?step-\d{8,}", path.name) is not None
    is_run = (path / "checkpoints").exists()
    return (path / MANIFEST).is_file() or (path.is_dir() and has_such_a_name and not is_run)


def newest_whole(parent: Path) -> tuple[Checkpoint | None, list[Path]]:
    """The newest whole checkpoint in `parent`, and the damaged ones that are newer."""
    damaged: list[DamagedCheckpoint] = []
    for path in reversed(list_checkpoints(parent).values()):
        try:
            checkpoint = Checkpoint.open(path)
        except DamagedCheckpoint as error:
            damaged.append(error)
            continue
        for each in damaged:
            log.warning("%s is damaged: %s. Using %s.", each.path, each.fault, path.name)
        return checkpoint, [each.path for each in damaged]
    if damaged:
        faults = "; ".join(f"in {each.path.name}, {each.fault}" for each in damaged)
        raise CheckpointError(
            f"Every checkpoint in {parent} is damaged: {faults}. Restore one from a backup, "
            "or start again in a new run_dir."
        )
    return None, []


def find_checkpoint(run: str | Path, which: str | int | None) -> Checkpoint:
    """`which` is "best", "last" or a step. `None` means the best, or failing that the last."""
    path = user_path(run)
    if not path.is_dir():
        raise CheckpointError(f"There is no folder {path}. Give a run or one of its checkpoints.")
    step = int(str(which)) if str(which).isdecimal() else None
    if step is None and which not in (None, "best", "last"):
        raise CheckpointError(f"The checkpoint must be best, last or a step, not {which!r}.")
    if is_checkpoint(path):
        checkpoint = Checkpoint.open(path)
        if step not in (None, checkpoint.step):
            raise CheckpointError(f"{path} is step {checkpoint.step}. For {which}, give its run.")
        return checkpoint

    parent = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    available = list_checkpoints(parent)
    if not available:
        raise CheckpointError(f"{path} holds no checkpoint. Give a run that has saved one.")
    if step is not None:
        return _open_step(available, step, path)

    last, _ = newest_whole(parent)
    assert last is not None
    if which == "last" or last.best_step == last.step:
        return last
    if last.best_step is None:
        if which == "best":
            raise CheckpointError(
                f"{path} has no best checkpoint, as no evaluation has run. Use last."
            )
        return last
    if which is None and last.best_step not in available:
        log.warning("The best checkpoint, step %d, is no longer in %s.", last.best_step, path)
        return last
    return _open_step(available, last.best_step, path)


def _open_step(available: dict[int, Path], step: int, run: Path) -> Checkpoint:
    if step not in available:
        steps = ", ".join(map(str, available))
        raise CheckpointError(f"{run} has no checkpoint of step {step}. It has steps {steps}.")
    return Checkpoint.open(available[step])
