"""The progress bar, or plain lines when stderr is not a terminal."""

import logging
import textwrap
import time

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.table import Column

from trainer.loggers.base import Record, Sink, StepFigures
from trainer.utils.console import SECONDS_BETWEEN_PLAIN_LINES, console, live_bar, log
from trainer.utils.formatting import duration, named_values

SECONDS_BETWEEN_REDRAWS = 0.2


class Terminal(Sink):
    def __init__(self, step: int, total_steps: int, last_step: int) -> None:
        """`last_step` is where this process will stop, at the latest."""
        self._total_steps, self._last_step = total_steps, last_step
        self._started = self._since = (step, time.monotonic())
        self._next_line = 0.0
        self._bar = None
        if console.is_terminal:
            figures = TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True)
            )
            columns = (BarColumn(bar_width=None), MofNCompleteColumn(), figures)
            # `step` redraws it, because a thread that held a lock could hang a forked worker.
            self._bar = live_bar(*columns, auto_refresh=False)
            self._job = self._bar.add_task("", total=total_steps, completed=step)
            self._bar.start()

    def step(self, figures: StepFigures) -> None:
        step, now = figures.step, time.monotonic()
        wait = SECONDS_BETWEEN_REDRAWS if self._bar else SECONDS_BETWEEN_PLAIN_LINES
        if now - self._since[1] < wait and step not in (self._started[0] + 1, self._last_step):
            return
        steps = step - self._since[0]
        pace = (now - self._started[1]) / (step - self._started[0])
        own_loss = f"loss {figures.loss:.4f}" if figures.updated else "no update"
        line = (
            f"{own_loss}  lr {figures.lr:.2e}  "
            f"{(now - self._since[1]) / steps * 1000:,.0f} ms/step  "
            f"{duration(pace * (self._last_step - step))} left"
        )
        self._since = (step, now)
        if self._bar:
            self._bar.update(self._job, completed=step, description=line, refresh=True)
        if not self._bar or now >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_PLAIN_LINES
            # A DEBUG message goes only to train.log.
            level = logging.DEBUG if self._bar else logging.INFO
            log.log(level, "step %d/%d  %s", step, self._total_steps, line)

    def record(self, record: Record) -> None:
        if "val/loss" in record:
            metrics = {key: value for key, value in record.items() if key != "step"}
            log.info("step %d/%d  %s", record["step"], self._total_steps, named_values(metrics))

    def log_text(self, step: int, name: str, text: str) -> None:
        log.info("step %d/%d  %s\n%s", step, self._total_steps, name, textwrap.indent(text, "  "))

    def close(self, status: str) -> None:
        if self._bar:
            self._bar.stop()
