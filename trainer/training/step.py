"""One step: the gradient of a whole global batch, however it is split, and then one update."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.data.loader import BatchLoader, RankBatch
from trainer.errors import ConfigError
from trainer.parallel.engine import Engine
from trainer.schedulers.schedule import Schedule
from trainer.training.ema import WeightAverage
from trainer.training.gradients import clip, gradients_of, total_norm
from trainer.training.precision import Precision
from trainer.utils.seeding import derive, seed_everything
from trainer.utils.validation import parameters_of

LARGEST_STATISTIC = 1 << 16  # elements; a larger buffer is too dear to copy at every step


@dataclass(frozen=True)
class StepResult:
    """What a step found, over all processes. With a weight of 0 there was nothing to learn."""

    weight: float = 0.0
    loss: float = 0.0
    penalty: float = 0.0
    grad_norm: float = 0.0

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.loss + self.penalty + self.grad_norm)

    @property
    def only_gradient_overflowed(self) -> bool:
        return self.skipped and math.isfinite(self.loss + self.penalty)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = parameters_of(type(optimizer).step).get("closure")
    return closure is not None and closure.default is closure.empty


@dataclass
class Step:
    engine: Engine
    feed: BatchLoader
    precision: Precision
    optimizer: Optimizer
    schedule: Schedule
    average: WeightAverage | None
    clip_norm: float | None

    def __post_init__(self) -> None:
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._needs_closure = needs_closure(self.optimizer)
        # By owner and name, since a module may replace a buffer rather than update it.
        self._statistics = [
            (module, name)
            for module in self.engine.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
            and buffer.numel() <= LARGEST_STATISTIC
        ]

    def __call__(self, share: RankBatch) -> StepResult:
        statistics = [getattr(module, name).detach().clone() for module, name in self._statistics]
        outcome = self._gradient(share)
        if outcome.skipped:
            # The schedule stands still, and running statistics forget the batch too.
            for (module, name), before in zip(self._statistics, statistics, strict=True):
                getattr(module, name).data = before
            return outcome
        if outcome.weight:
            self._update(share, outcome)
        self.schedule.advance()
        return outcome

    def gradients(self, shares: Iterable[RankBatch]) -> Iterator[None]:
        """Leaves each global batch's plain gradient in `.grad` in turn, and updates nothing."""
        for share in shares:
            if weight := self._total_weight(share):
                with self._without_loss_scale():
                    self._accumulate(share, weight)
                yield
        self._clear_gradients()

    def _gradient(self, share: RankBatch) -> StepResult:
        """Leaves the step's clipped gradient in `.grad`."""
        if not (weight := self._total_weight(share)):
            return StepResult()
        loss = self._accumulate(share, weight)
        with self.engine.using_weights("The task's penalty"):
            penalty = self._add_penalty()
        if not (gradients := gradients_of(self._parameters)):
            raise ConfigError("The task's loss does not depend on any trainable parameter.")
        self.precision.unscale(self.optimizer)

        # The step's one wait for the device.
        values = [loss, total_norm(gradients), *penalty]
        own_loss, norm, *penalties = torch.stack(values).tolist()
        (mean_loss,) = self.engine.world.sum([own_loss])
        clip(gradients, norm, self.clip_norm)
        return StepResult(weight, mean_loss, sum(penalties), norm)

    def _total_weight(self, share: RankBatch) -> float:
        return self.engine.world.sum([sum(each.weight for each in share.micro_batches)])[0]

    def _accumulate(self, share: RankBatch, total_weight: float) -> Tensor:
        """Runs the micro-batches, and returns this process's part of the mean loss."""
        engine, world = self.engine, self.engine.world
        # A batch without weight would give a loss of 0/0.
        passes = [each for each in share.micro_batches if each.weight]
        while len(passes) < engine.least_passes(share.most_passes, training=True):
            passes.append(self.feed.filler)

        self._clear_gradients()
        seed_everything(derive(self.feed.seed, "compute", share.number, world.rank), world.device)
        parts: list[Tensor] = []
        for each in passes:
            with engine.accumulating(last=len(parts) == len(passes) - 1, filler=not each.weight):
                with self.precision.autocast():
                    loss = _scalar(engine.loss(each.batch), "loss")
                part = loss if each.weight == total_weight else loss * (each.weight / total_weight)
                # The engines average over processes, where a sum is wanted.
                self.precision.backward(part if world.size == 1 else part * world.size)
            parts.append(part.detach())
        return parts[0] if len(parts) == 1 else torch.stack(parts).sum()

    def _add_penalty(self) -> list[Tensor]:
        """Every process adds the whole penalty, after the gradients have been exchanged."""
        penalty: Any = self.engine.task.penalty(self.engine.model)
        if penalty is None:
            return []
        penalty = penalty.full_tensor() if hasattr(penalty, "full_tensor") else penalty
        if _scalar(penalty, "penalty", learns=False).requires_grad:
            self.precision.backward(penalty)
        return [penalty.detach().reshape(())]

    def _update(self, share: RankBatch, outcome: StepResult) -> None:
        if self._needs_closure:
            known = [outcome]  # the first call asks for the gradient that is there already

            def closure() -> Any:
                found = known.pop() if known else self._gradient(share)
                return torch.tensor(found.loss + found.penalty, dtype=torch.float64)

            self.optimizer.step(closure)
        else:
            self.optimizer.step()
        with torch.no_grad(), self.engine.using_weights("The task's after_update"):
            self.engine.task.after_update(self.engine.model)
        if self.average:
            self.average.update()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @contextmanager
    def _without_loss_scale(self) -> Iterator[None]:
        scaler, self.precision.scaler = self.precision.scaler, None
        try:
            yield
        finally:
            self.precision.scaler = scaler


def _scalar(value: Any, method: str, learns: bool = True) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ConfigError(
            f"The task's {method} must be one number in a tensor, a mean; not {found}."
        )
    if learns and not value.requires_grad:
        raise ConfigError(f"The task's {method} does not depend on any trainable parameter.")
    if value.dtype in (torch.float16, torch.bfloat16):
        value = value.float()
    return value.reshape(()) if value.ndim else value
