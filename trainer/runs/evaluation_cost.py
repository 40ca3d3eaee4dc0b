"""Warns when the default hold-out is so large that a run mostly evaluates."""

import math

import numpy as np

from trainer.config.roles import TaskDeclaration
from trainer.data.loader import BatchLoader
from trainer.training.state import Training
from trainer.utils.console import log
from trainer.utils.formatting import counted

COST_OF_A_TRAINED_ROW = 3  # In forward passes: the backward pass costs about two.
ADVISED_SHARE_OF_TRAINING = 0.1
# Below both of these, an evaluation is brief however short the run is.
MANY_ROWS, MANY_TOKENS = 2000, 100_000
ROWS_MEASURED = 256


def warn_of_costly_hold_out(training: Training) -> None:
    """It goes by counts of rows, so that `trainer plan` and every machine say the same."""
    config = training.config
    # A run that has started cannot hold out other rows.
    if not training.evaluator or training.progress.step or not _holds_out_by_default(training):
        return
    val, steps = training.evaluator.loader, training.total_steps
    evaluations = math.ceil(steps / (training.eval_every or steps))
    trained = steps * config.train.batch_size
    cost_of_training = trained * COST_OF_A_TRAINED_ROW
    if evaluations * len(val) <= cost_of_training or not _is_large(val):
        return
    rows = max(ADVISED_SHARE_OF_TRAINING * cost_of_training / evaluations, config.train.batch_size)
    if rows < len(val):
        fraction = rows / (len(training.loader) + len(val))
        log.warning(
            "Evaluation will cost about %.1f times as much as training: %s of the %s that are "
            "held out by default, against %s trained. Hold out fewer with task.val_fraction=%s.",
            evaluations * len(val) / cost_of_training,
            *(counted(evaluations, "evaluation"), counted(len(val), "row"), f"{trained:,}"),
            np.format_float_positional(fraction, precision=1, fractional=False),
        )


def _holds_out_by_default(training: Training) -> bool:
    settings = training.config.saved()["task"]
    sources = TaskDeclaration.of_object(training.task).sources_in(settings) or [{}]
    inherits = any(each.get("val") is None and each.get("val_fraction") is None for each in sources)
    return inherits and settings.get("val") is None and settings.get("val_fraction", 0) is None


def _is_large(val: BatchLoader) -> bool:
    if len(val) >= MANY_ROWS or val.lengths is None:
        return len(val) >= MANY_ROWS
    return val.lengths[np.arange(min(len(val), ROWS_MEASURED))].mean() * len(val) >= MANY_TOKENS
