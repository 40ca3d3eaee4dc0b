"""What every logger can do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]  # One line of metrics.jsonl.


@dataclass(frozen=True)
class Start:
    """What a tracker gets when a run starts or resumes."""

    folder: Path
    config: dict[str, Any]
    step: int
    # False after a crash, a fork or a changed config: the tracker then catches up from the history.
    in_step: bool


class Logger:
    """Loggers run in the main process only."""

    @staticmethod
    def check() -> None:
        """Called before anything loads, to refuse a tracker that cannot work here."""

    def step(self, step: int, loss: float, lr: float) -> None:
        """Called after every step, so it must be cheap."""

    def record(self, record: Record) -> None:
        """Called with each line of metrics.jsonl."""

    def flush(self) -> None:
        """Called before each checkpoint, which must never be ahead of the records."""

    def close(self, status: str) -> None:
        """Called at the end, whatever the status."""
