"""The two kinds of receivers: `Logger` for a tracker, and `Sink` for a file or the terminal."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]  # This is one line of metrics.jsonl.


class Logger:
    """The base of a tracker. Name your subclass in `log.to=[{_target_: my_file.MyLogger}]`.

    It is built once for each launch, in a process of its own beside rank 0, so it can neither
    slow nor end training. A call that raises is made again later, and no record is skipped.
    """

    def start(self, config: dict[str, Any], folder: Path, step: int) -> None:
        """Called first, with the settings and the run's folder.

        The logger has been given everything up to `step`, which is 0 if it is new to the run. All
        later records follow, even those that it was given before a crash.
        """

    def log(self, step: int, values: dict[str, float]) -> None:
        """Called with each record. A step's training and its evaluation have one each."""

    def log_text(self, step: int, name: str, text: str) -> None:
        """Called with plain text, such as a sample of what the model writes."""

    def close(self, status: str) -> None:
        """Called last, with "finished", "early_stopped", "stopped", "failed" or "killed"."""


class StepFigures(NamedTuple):
    """The loss and the norm are `None` for a step that had nothing to compute."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float
    updated: bool


@dataclass(frozen=True)
class Start:
    """What a sink gets when a run starts or resumes."""

    folder: Path
    config: dict[str, Any]
    step: int
    # It is false after a crash, a fork or a change. The sink then catches up from the history.
    in_step: bool


class Sink:
    """Takes what the loop reports, on rank 0. The loop waits for it, so it uses no network."""

    def step(self, figures: StepFigures) -> None:
        """Called after every step, so it must be cheap."""

    def record(self, record: Record) -> None:
        """Called with each line of metrics.jsonl."""

    def log_text(self, step: int, name: str, text: str) -> None:
        """Called with plain text, such as a sample of what the model writes."""

    def flush(self) -> None:
        """Called before each checkpoint, which must never be ahead of the records."""

    def close(self, status: str) -> None:
        """Called at the end, whatever the status."""
