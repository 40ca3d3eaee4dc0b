"""Turns steps and evaluations into the records that loggers get."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from trainer.data.loader import RankBatch
from trainer.loggers.base import Logger, Record
from trainer.training.progress import Window, loggable
from trainer.training.state import Training
from trainer.training.step import StepResult


class Recorder:
    def __init__(self, training: Training, loggers: Sequence[Logger]) -> None:
        self._training, self._loggers = training, loggers

    def add_step(
        self, share: RankBatch, outcome: StepResult, seconds: float, rates: Record
    ) -> None:
        training, progress = self._training, self._training.progress
        window = progress.window
        window.steps += 1
        window.seconds += seconds
        window.rows += share.rows
        window.tokens += share.tokens
        window.padded_tokens += share.padded_tokens
        if not outcome.skipped:
            window.weight += outcome.weight
            window.weighted_loss += outcome.weight * outcome.loss
        for logger in self._loggers:
            logger.step(progress.step, outcome.loss, rates["lr"])
        if progress.step % training.config.log.every == 0 or progress.step == training.total_steps:
            self._write(self._summarise(window, outcome, rates))
            progress.window = Window()

    @contextmanager
    def adding_evaluation(self, metrics: Mapping[str, float]) -> Iterator[None]:
        """Writes an evaluation's record, with whatever callbacks log in the meantime."""
        window = self._training.progress.window
        for_training, window.logged = window.logged, {}
        try:
            yield
        finally:
            logged, window.logged = window.logged, for_training
            self._write({**metrics, **logged})

    def _write(self, values: Mapping[str, float]) -> None:
        progress = self._training.progress
        progress.metrics |= values
        for logger in self._loggers:
            logger.record({"step": progress.step, **values})

    def flush(self) -> None:
        for logger in self._loggers:
            logger.flush()

    def _summarise(self, window: Window, last: StepResult, rates: Record) -> Record:
        training = self._training
        loss = window.weighted_loss / window.weight if window.weight else math.nan
        with training.engine.using_weights("The task's train_metrics"):
            extra = loggable(training.task.train_metrics(training.model, loss))
        record = {
            "train/loss": loss,
            **extra,
            **rates,
            "grad_norm": last.grad_norm,
            "epoch": training.progress.rows_seen / training.order.rows,
            "ms_per_batch": 1000 * window.seconds / window.steps,
            "rows_per_second": window.rows / window.seconds,
        }
        if window.padded_tokens:
            record["tokens_per_second"] = window.tokens / window.seconds
            record["padding"] = 1 - window.tokens / window.padded_tokens
        if scaler := training.step.precision.scaler:
            record["loss_scale"] = scaler.get_scale()
        if training.progress.skipped:
            record["skipped"] = training.progress.skipped
        return record | window.logged
