"""Saves a run that has lost its folder into a new one."""

import shlex
import tempfile
from pathlib import Path

from trainer.errors import TrainingFailed
from trainer.runs.folder import RunFolder, new_run_path
from trainer.runs.report import program
from trainer.training.saving import Saver, weights_are_finite
from trainer.training.state import Training
from trainer.utils.console import log


def rescue(training: Training, saver: Saver) -> None:
    """Every rank must call it, between two steps."""
    world, step = training.world, training.progress.step
    if not step or not weights_are_finite(training.model, world):
        return
    try:
        saver.store.wait()
        path = world.on_main(_new_folder)
        saver.move_to(RunFolder(path).checkpoints)
        saver.save(step, best_step=None)
        saver.store.wait()
    except TrainingFailed as failure:
        log.warning("Step %d could not be saved elsewhere. %s", step, failure)
        return
    command = f"{program()} resume={shlex.quote(str(path))}"
    if training.config.checkpoint.mirror:  # That still belongs to the folder with the history.
        command += " checkpoint.mirror=null"
    log.info("Step %d is saved in a new folder. To go on from it:\n  %s", step, command)


def _new_folder() -> Path:
    try:
        usual = new_run_path()
        usual.parent.mkdir(parents=True, exist_ok=True)
        # Several jobs of a sweep may need one in the same second.
        name = tempfile.mkdtemp(prefix=f"{usual.name}-rescued-", dir=usual.parent)
    except OSError as error:
        raise TrainingFailed(f"No folder can be made in outputs: {error.strerror}.") from None
    return usual.with_name(Path(name).name)
