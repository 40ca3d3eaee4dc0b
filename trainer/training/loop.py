"""The training loop: step, record, evaluate, save, and know when to end."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import TypeVar

from trainer.callback import Run
from trainer.data.loader import RankBatch
from trainer.errors import TrainerError, TrainingFailed
from trainer.loggers.base import Logger
from trainer.runs.folder import RunFolder, Summary
from trainer.training.records import Recorder
from trainer.training.saving import Saver
from trainer.training.state import Training
from trainer.training.step import StepResult
from trainer.training.stopping import Interruptions
from trainer.utils.console import log

T = TypeVar("T")


class Loop:
    """Runs in every process. Each decision is the same in all of them."""

    def __init__(
        self,
        training: Training,
        folder: RunFolder,
        loggers: Sequence[Logger],
        interruptions: Interruptions,
    ) -> None:
        self.training, self.progress, self.config = training, training.progress, training.config
        self.folder, self.interruptions = folder, interruptions
        self.recorder, self.saver = Recorder(training, loggers), Saver(training, folder)
        self.view = Run(
            training.model,
            training.step.optimizer,
            training.total_steps,
            folder.path,
            training.engine.world.is_main,
            training.progress,
        )
        self.signal = 0
        self._out_of_time = self._save_due = self._rehearsed = False
        self._unsaved = self.progress.step == 0
        self._clock = time.perf_counter()

    def run(self) -> str:
        """Trains until there is a reason to end, saves, and returns the status."""
        self._call_back("on_start")
        with self._shares() as shares:
            while True:
                self._confer()
                if self._evaluation_is_due():
                    self._between_steps(self._evaluate)
                if status := self._reason_to_end():
                    break
                if self._save_due:
                    self._save()
                self._step(shares)
            self._save()
        self.saver.store.wait()
        self._call_back("on_end", status)
        return status

    @contextmanager
    def _shares(self) -> Iterator[Iterator[RankBatch]]:
        batches = self.training.order.batches(self.progress.rows_seen)
        numbered = enumerate(batches, start=self.progress.step + 1)
        with closing(self.training.step.feed.load(numbered)) as shares:
            try:
                yield shares
            except KeyboardInterrupt as interrupt:
                shares.throw(interrupt)  # so that it does not wait for its workers

    def _between_steps(self, work: Callable[[], T]) -> T:
        """A fault in loading or evaluating leaves the state whole, so it is saved first."""
        try:
            return work()
        except Exception:
            if self.progress.step and self.training.engine.world.size == 1:  # or others would wait
                with suppress(TrainerError, TrainingFailed):
                    self._save()
            raise

    def _step(self, shares: Iterator[RankBatch]) -> None:
        started, progress = time.perf_counter(), self.progress
        share = self._between_steps(shares.__next__)
        rates = self.training.step.schedule.rates()
        outcome = self.training.step(share)
        progress.step += 1
        progress.rows_seen += share.rows
        self._unsaved = True
        self._count_skip(outcome)
        self._call_back("on_step", outcome.loss)
        self.recorder.add_step(share, outcome, time.perf_counter() - started, rates)
        self.saver.store.raise_if_failed()
        if not self._rehearsed and outcome.weight and not outcome.skipped:
            self._rehearsed = True
            self.saver.rehearse()

    def _count_skip(self, outcome: StepResult) -> None:
        progress = self.progress
        if not outcome.skipped:
            progress.skipped_in_a_row *= not outcome.weight
            return
        progress.skipped += 1
        if outcome.only_gradient_overflowed and self.training.step.precision.is_searching():
            log.debug(
                "Step %d overflowed in fp16 and was skipped, with a lower scale.", progress.step
            )
            return
        progress.skipped_in_a_row += 1
        what = "gradient" if outcome.only_gradient_overflowed else "loss"
        log.warning("Step %d was skipped: its %s is not finite.", progress.step, what)
        if progress.skipped_in_a_row >= self.config.train.max_skipped:
            raise TrainingFailed(
                f"The {what} was not finite in {progress.skipped_in_a_row} steps in a row, up to "
                f"step {progress.step}. Lower optim.lr, lengthen the warm-up, use bf16 or fp32 "
                "rather than fp16, or look for NaN in the data. No bad weights were saved."
            )

    def _evaluation_is_due(self) -> bool:
        progress, every = self.progress, self.training.eval_every
        if self.training.evaluator is None or progress.evaluated_step == progress.step:
            return False
        is_last = progress.step >= self.training.total_steps or progress.stop_requested
        return is_last or bool(every and progress.step % every == 0)

    def _evaluate(self) -> None:
        training, progress, average = self.training, self.progress, self.training.step.average
        assert training.evaluator and training.monitor
        with average.in_place_of_weights() if average else nullcontext():
            metrics = training.evaluator(interrupted=self._confer)
        if metrics is None:
            return  # it is still due after a resume
        progress.evaluated_step, self._unsaved = progress.step, True
        value = metrics[training.monitor.metric]
        training.step.schedule.observe(value)
        if not math.isfinite(value):
            log.warning(
                "%s is %s, so this step cannot be the best.", training.monitor.metric, value
            )
        gained = training.monitor.improves(value, progress.best["value"] if progress.best else None)
        gained = gained and self.saver.weights_are_finite()
        progress.evaluations_without_gain = 0 if gained else progress.evaluations_without_gain + 1
        if gained:
            progress.best = {
                "step": progress.step,
                "metric": training.monitor.metric,
                "value": value,
            }
        with self.recorder.adding_evaluation(metrics):
            self._call_back("on_evaluate", metrics)
        self._confer()
        self._save_due |= gained
        self.write_summary("running")

    def _confer(self) -> bool:
        """Shares what only this process may know. Returns whether to stop now."""
        own = (
            self.interruptions.signal,
            self.interruptions.out_of_time(self.saver.seconds_needed()),
            self.saver.is_due(),
            self.progress.stop_requested,
        )
        signal, out_of_time, save_due, requested = self.training.engine.world.max(own)
        self.signal, self._save_due = int(signal), bool(save_due)
        self._out_of_time |= bool(out_of_time)
        self.progress.stop_requested = bool(requested)
        return bool(self.signal) or self._out_of_time

    def _reason_to_end(self) -> str | None:
        progress, patience = self.progress, self.config.eval.patience
        if self._evaluation_is_due():  # it was interrupted
            return "stopped"
        if progress.step >= self.training.total_steps:
            return "finished"
        if progress.stop_requested or (patience and progress.evaluations_without_gain >= patience):
            return "early_stopped"
        if self.signal or self._out_of_time or progress.step == self.config.train.stop_after:
            return "stopped"
        return None

    def _save(self) -> None:
        if self._unsaved:
            self.recorder.flush()
            self.write_summary("running")
            self.saver.save()
            self._unsaved = False

    def write_summary(self, status: str, error: str | None = None) -> Summary:
        training, progress = self.training, self.progress
        now = time.perf_counter()
        progress.seconds, self._clock = progress.seconds + now - self._clock, now
        summary = Summary(
            status=status,
            step=progress.step,
            run_dir=self.folder.path,
            total_steps=training.total_steps,
            rows=training.rows,
            metrics=dict(progress.metrics),
            best=progress.best,
            monitor=training.monitored,
            seconds=round(progress.seconds, 3),
            skipped=progress.skipped,
            error=error,
        )
        if training.engine.world.is_main:
            self.folder.write_summary(summary)
        return summary

    def _call_back(self, hook: str, *arguments: object) -> None:
        for name, callback in self.training.callbacks.items():
            with self.training.engine.using_weights(f"callbacks.{name}", in_step=False):
                getattr(callback, hook)(self.view, *arguments)
            self.training.flags.check(f"callbacks.{name}")
