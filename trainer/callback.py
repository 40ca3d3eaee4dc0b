"""Hooks for the user's own code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer


class Run(Protocol):
    """What a callback sees of the run."""

    @property
    def model(self) -> nn.Module: ...
    @property
    def optimizer(self) -> Optimizer: ...
    @property
    def step(self) -> int: ...
    @property
    def total_steps(self) -> int: ...
    @property
    def folder(self) -> Path: ...
    @property
    def is_main(self) -> bool: ...

    def log(self, values: Mapping[str, float]) -> None:
        """Adds values to the next record."""

    def stop(self) -> None:
        """Ends the run after this step, as early stopping does."""


class Callback:
    """Override the hooks that you need, and name the class in `callbacks.NAME._target_`.

    Hooks run in every process, between steps. Whatever a callback must remember across a resume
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
