"""Hooks for the user's own code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from trainer.task import Task
    from trainer.training.progress import Progress


@dataclass(frozen=True)
class Run:
    """What a callback sees of the run."""

    model: nn.Module
    optimizer: Optimizer
    total_steps: int
    folder: Path
    is_main: bool
    task: Task
    _progress: Progress
    _rows: Callable[[], list[int]]
    _write_text: Callable[[str, str], None]

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def rows(self) -> list[int]:
        """In `on_step`, the numbers of the step's rows on all ranks. Otherwise it is empty."""
        return self._rows()

    def log(self, values: Mapping[str, float]) -> None:
        """Adds values to the next training record, or in `on_evaluate` to that evaluation's."""
        self._progress.log(values)

    def log_text(self, name: str, text: str) -> None:
        """Logs plain text at this step, as a sample is logged. Only rank 0's text is kept."""
        self._write_text(name, text)

    def stop(self) -> None:
        """Ends the run after this step, as early stopping does."""
        self._progress.stop_requested = True


class Callback:
    """Override the hooks that you need, and name the class in `callbacks.NAME._target_`.

    Hooks run on every rank, between steps. Whatever a callback must remember across a resume
    goes in `state_dict`.
    """

    def on_start(self, run: Run) -> None:
        """Before the first step of this process, so again after each resume."""

    def on_step(self, run: Run, loss: float) -> None:
        """After each step, with its mean loss. The step's gradients are still in `.grad`."""

    def on_evaluate(self, run: Run, metrics: Mapping[str, float]) -> None:
        """After each evaluation."""

    def on_end(self, run: Run, status: str) -> None:
        """After the last save, with "finished", "early_stopped" or "stopped"."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave."""
