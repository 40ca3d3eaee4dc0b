"""The further means that a task's loss may return, added up with the loss's own weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.errors import ConfigError
from trainer.parallel.world import World

# By name, the sum of weight times value, and the sum of the weights.
MetricSums = dict[str, tuple[float, float]]


def add_sums(total: MetricSums, more: MetricSums) -> None:
    for name, (weighted, weight) in more.items():
        before = total.get(name, (0.0, 0.0))
        total[name] = before[0] + weighted, before[1] + weight


class LossMetrics:
    def __init__(self, world: World) -> None:
        self._world = world
        self._of_step: list[tuple[str, Any, float]] = []
        self._were_returned = False
        self._are_exchanged: bool | None = None  # The first step decides, for all ranks alike.

    def start_step(self) -> None:
        self._of_step = []

    def add(self, metrics: Mapping[str, Any] | None, weight: float) -> None:
        """Takes one micro-batch's. Tensors stay on their device, so that nothing waits for it."""
        if metrics is None:
            return
        self._were_returned = True
        for name, value in metrics.items():
            is_number = value.numel() == 1 if isinstance(value, Tensor) else _is_number(value)
            if not is_number or name in ("loss", "train/loss"):
                raise ConfigError(
                    f"Beside the loss, the task returns {name!r}. That must be one number, a mean, "
                    "with a name other than loss."
                )
            if weight:
                kept = value.detach() if isinstance(value, Tensor) else value
                self._of_step.append((f"train/{str(name).removeprefix('train/')}", kept, weight))

    def sums(self) -> MetricSums:
        """Of this step, over all ranks."""
        own: MetricSums = {}
        for name, value, weight in self._of_step:
            add_sums(own, {name: (weight * float(value), weight)})
        if self._world.size == 1:
            return own
        if self._are_exchanged is None:
            self._are_exchanged = bool(self._world.max([self._were_returned])[0])
        if self._were_returned and not self._are_exchanged:
            raise ConfigError(
                "The task's loss has begun to return metrics in the middle of the run. Return "
                "(loss, metrics) from the first step on, with an empty dict if there are none."
            )
        total: MetricSums = {}
        for of_rank in self._world.gather(own) if self._are_exchanged else ():
            add_sums(total, of_rank)
        return total


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)
