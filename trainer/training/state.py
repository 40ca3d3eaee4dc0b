"""Everything that one run consists of, and the part of it that a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.callback import Callback
from trainer.config.schema import Config
from trainer.data.sampler import Sampler
from trainer.optim.state import NamedOptimizerState
from trainer.parallel.engine import Engine
from trainer.task import Task
from trainer.training.evaluation import Evaluator, Monitor
from trainer.training.flags import Flags
from trainer.training.progress import Progress
from trainer.training.step import Step


@dataclass
class Training:
    config: Config
    task: Task
    engine: Engine
    order: Sampler
    step: Step
    evaluator: Evaluator | None
    monitor: Monitor | None
    callbacks: dict[str, Callback]
    total_steps: int
    eval_every: int | None
    identity: dict[str, Any]  # what a resume must find unchanged
    progress: Progress

    def __post_init__(self) -> None:
        self.optimizer_state = NamedOptimizerState(self.model, self.step.optimizer)
        self.flags = Flags(self.model)

    @property
    def model(self) -> nn.Module:
        return self.engine.model

    @property
    def rows(self) -> dict[str, int]:
        return {"train": self.order.rows, "val": len(self.evaluator.feed) if self.evaluator else 0}

    @property
    def monitored(self) -> dict[str, str] | None:
        return dict(vars(self.monitor)) if self.monitor else None

    def optional_state(self) -> dict[str, Any]:
        """Whatever else has `state_dict` and `load_state_dict` in this run, by its part's name."""
        parts = {
            "scaler": self.step.precision.scaler,
            "flags": self.flags if self.callbacks else None,
            "ema": self.step.average,
            "task": self.task if hasattr(self.task, "state_dict") else None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": {
                "config": self.config.saved(),
                "identity": self.identity,
                "monitor": self.monitored,
            },
            "assets": self.task.assets(),
            "progress": self.progress.state_dict(),
            "model": self.task.weights_to_save(self.model),
            "optimizer": self.optimizer_state.state_dict(),
            "schedule": self.step.schedule.state_dict(),
            "callbacks": {name: each.state_dict() for name, each in self.callbacks.items()},
            **{name: part.state_dict() for name, part in self.optional_state().items()},
        }
