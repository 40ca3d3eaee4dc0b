"""What every logger can do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]  # This is one line of metrics.jsonl.


class StepFigures(NamedTuple):
    """The loss and the norm are `None` for a step that had nothing to compute."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float
    updated: bool


@dataclass(frozen=True)
class Start:
    """What a tracker gets when a run starts or resumes."""

    folder: Path
    config: dict[str, Any]
    step: int
    # It is false after a crash, a fork or a change. The tracker then catches up from the history.
    in_step: bool


class Sink:
    """Takes what the loop reports, on rank 0. The loop waits for it, so it uses no network."""

    @staticmethod
    def check() -> None:
        """Called before anything loads, to refuse a tracker that cannot work here."""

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
