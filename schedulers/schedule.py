"""One way to drive, save and restore any scheduler, whether it counts updates or reads a metric."""

import dataclasses
import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trainer.errors import ConfigError
from trainer.schedulers.build import SchedulerRecipe
from trainer.schedulers.warmup import Warmup, takes_metric
from trainer.utils.torch_compat import mark_as_stepped
from trainer.utils.validation import needs_argument, parameters_of

# These hold what a metric-driven scheduler has learnt from the evaluations so far.
_EVIDENCE = ("best", "num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter")


class Schedule:
    """The trainer calls `advance` after each step, and `observe` after each evaluation."""

    def __init__(
        self, recipe: SchedulerRecipe, optimizer: Optimizer, total_steps: int, mode: str
    ) -> None:
        """`mode` is the direction of the monitored metric, "min" or "max"."""
        if _wants_direction(recipe.entry.target):
            if recipe.arguments.get("mode", mode) != mode:
                raise ConfigError(
                    f"sched.mode contradicts the monitored metric, whose direction is {mode}. "
                    "Remove it: eval.monitor and eval.mode set the direction."
                )
            recipe = dataclasses.replace(recipe, arguments={**recipe.arguments, "mode": mode})
        self.optimizer, self.total_steps = optimizer, total_steps
        self.arguments = recipe.arguments_for(optimizer, total_steps)
        self.warmup_steps = recipe.warmup_steps(total_steps)
        self._base_lr = optimizer.defaults.get("lr")
        self.built_lrs = self._lrs()
        self.scheduler = recipe.build(optimizer, total_steps)
        self.takes_metric = takes_metric(self.scheduler)
        self.updates = 0
        # The schedule also moves on steps that update nothing, which torch would warn about.
        mark_as_stepped(optimizer)

    def advance(self) -> None:
        """Moves on by one update."""
        self.updates += 1
        if not self.takes_metric or isinstance(self.scheduler, Warmup):
            self.scheduler.step()

    def observe(self, metric: float) -> None:
        """Takes in the monitored metric of one evaluation."""
        if self.takes_metric:
            self.scheduler.step(metric)

    def rates(self) -> dict[str, float]:
        """The base rate as `lr`, and as `lr/GROUP` that of each group with a rate of its own."""
        lrs, groups = self._lrs(), self.optimizer.param_groups
        base = self._base_lr or self.built_lrs[0]
        # If every group has its own rate, the base is where a group without one would be.
        own = max(self.built_lrs) if base not in self.built_lrs else base
        rates = {"lr": lrs[self.built_lrs.index(own)] * (base / own if own else 1.0)}
        for group, lr, built in zip(groups, lrs, self.built_lrs, strict=True):
            if built != base:
                rates[f"lr/{group['name']}"] = lr
        return rates

    def state_dict(self) -> dict[str, Any]:
        warm = self.takes_metric and self.updates >= self.warmup_steps
        first, built = self._lrs()[0], self.built_lrs[0]
        return {
            "updates": self.updates,
            "total_steps": self.total_steps,
            "lr": self.rates()["lr"],
            "scheduler": self.scheduler.state_dict(),
            # With these two, `seek` lets another metric-driven scheduler carry on.
            "reduction": first / built if warm and built else None,
            "evidence": {k: v for k, v in vars(self._innermost).items() if warm and k in _EVIDENCE},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues the same schedule. The rates themselves are in the optimizer's state."""
        self.updates = state["updates"]
        self.scheduler.load_state_dict(state["scheduler"])

    def seek(self, state: dict[str, Any], same_metric: bool) -> None:
        """Goes to where this new schedule stands after as many updates as the saved one made."""
        updates = state["updates"]
        # LambdaLR is a closed form, so only the last update has to be replayed.
        if type(self.scheduler) is LambdaLR and updates:
            self.updates = self.scheduler.last_epoch = updates - 1
        with warnings.catch_warnings(action="ignore"):
            while self.updates < updates:
                self.advance()
        if self.takes_metric and state["reduction"] is not None and updates >= self.warmup_steps:
            for group in self.optimizer.param_groups:
                group["lr"] *= state["reduction"]
            for key, value in state["evidence"].items():
                if same_metric and hasattr(self._innermost, key):
                    setattr(self._innermost, key, value)

    @property
    def _innermost(self) -> Any:
        return self.scheduler.inner if isinstance(self.scheduler, Warmup) else self.scheduler

    def _lrs(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]


def _wants_direction(target: Any) -> bool:
    step = getattr(target, "step", None)
    return step is not None and needs_argument(step, skip=1) and "mode" in parameters_of(target)
