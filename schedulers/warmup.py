"""A linear warm-up in front of a scheduler that has none of its own."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from trainer.utils.validation import needs_argument


def takes_metric(scheduler: Any) -> bool:
    """Whether the scheduler steps on a validation metric, as ReduceLROnPlateau does."""
    if isinstance(scheduler, Warmup):
        return takes_metric(scheduler.inner)
    return needs_argument(scheduler.step)


class Warmup(LRScheduler):
    """Raises the lr from 0 to where `inner` starts, and then hands over to it.

    Call `step()` after each update. If `inner` takes a metric, also call `step(metric)` after each
    evaluation; evaluations during the warm-up are not counted.
    """

    def __init__(self, inner: Any, steps: float) -> None:
        # LRScheduler's constructor is left out: it would take a step that `inner` has taken.
        self.inner, self.steps = inner, steps
        self.optimizer = inner.optimizer
        self.last_epoch = 0
        self._inner_takes_metric = takes_metric(inner)
        self._target_lrs = self.get_last_lr()
        self._ramp()

    def step(self, metric: float | None = None) -> None:
        warm = self.last_epoch >= self.steps
        if metric is not None:
            if warm:
                self.inner.step(metric)
            return
        self.last_epoch += 1
        if not warm:
            self._ramp()
        elif not self._inner_takes_metric:
            self.inner.step()

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self.inner.load_state_dict(state_dict["inner"])
        if self.last_epoch < self.steps:
            self._ramp()

    def _ramp(self) -> None:
        share = min(1.0, self.last_epoch / self.steps)
        for group, lr in zip(self.optimizer.param_groups, self._target_lrs, strict=True):
            group["lr"] = lr * share
