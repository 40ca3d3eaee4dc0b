"""Turns steps and evaluations into the records that loggers get."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.data.loader import RankBatch
from trainer.loggers.base import Logger, Record
from trainer.parallel.engine import Engine
from trainer.training.precision import Precision
from trainer.training.progress import Progress, RecordWindow, loggable
from trainer.training.step import StepResult


@dataclass(frozen=True)
class Recorder:
    loggers: Sequence[Logger]
    progress: Progress
    engine: Engine
    precision: Precision
    rows_per_epoch: int

    def add_step(self, batch: RankBatch, result: StepResult, seconds: float, lr: float) -> None:
        window = self.progress.window
        window.steps += 1
        window.seconds += seconds
        window.rows += batch.rows
        window.tokens += batch.tokens
        window.padded_tokens += batch.padded_tokens
        if not result.skipped:
            window.weight += result.weight
            window.weighted_loss += result.weight * result.loss
        loss = result.loss if result.weight and not result.skipped else math.nan
        for logger in self.loggers:
            logger.step(self.progress.step, loss, lr)

    def write_training_record(self, grad_norm: float, rates: Mapping[str, float]) -> None:
        """Sums up the steps since the last one. The norm and the rates are the latest step's."""
        progress, window, engine = self.progress, self.progress.window, self.engine
        loss = window.weighted_loss / window.weight if window.weight else math.nan
        with engine.using_weights("The task's train_metrics"):
            own_metrics = loggable(engine.task.train_metrics(engine.model, loss))
        record = {
            "train/loss": loss,
            **own_metrics,
            **rates,
            "grad_norm": grad_norm,
            "epoch": progress.rows_seen / self.rows_per_epoch,
            "ms_per_batch": 1000 * window.seconds / window.steps,
            "rows_per_second": window.rows / window.seconds,
        }
        if window.padded_tokens:
            record["tokens_per_second"] = window.tokens / window.seconds
            record["padding"] = 1 - window.tokens / window.padded_tokens
        if scaler := self.precision.scaler:
            record["loss_scale"] = scaler.get_scale()
        if progress.skipped:
            record["skipped"] = progress.skipped
        self._write(record | self._cap_of("train") | window.logged)
        progress.window = RecordWindow()

    @contextmanager
    def evaluation_record(self, metrics: Mapping[str, float]) -> Iterator[None]:
        """Writes an evaluation's record, with whatever callbacks log inside the block."""
        window = self.progress.window
        for_training, window.logged = window.logged, {}
        try:
            yield
        finally:
            logged, window.logged = window.logged, for_training
            self._write({**metrics, **self._cap_of("val"), **logged})

    def write_text(self, name: str, text: str) -> None:
        for logger in self.loggers:
            logger.log_text(self.progress.step, name, text)

    def flush(self) -> None:
        for logger in self.loggers:
            logger.flush()

    def _cap_of(self, split: str) -> dict[str, float]:
        if not (cap := self.progress.caps().get(split)):
            return {}
        *_, step = (each["step"] for each in self.progress.cap_changes if each["split"] == split)
        return {f"{split}_cap_{cap.unit}": cap.size, f"{split}_cap_step": step}

    def _write(self, values: Record) -> None:
        self.progress.metrics |= values
        for logger in self.loggers:
            logger.record({"step": self.progress.step, **values})
