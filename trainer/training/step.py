"""One step: the gradient of a whole global batch, however it is split, and then one update."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.data.loader import BatchLoader, GlobalBatch, MicroBatch, RankBatch
from trainer.errors import ConfigError
from trainer.parallel.engine import Engine
from trainer.schedulers.schedule import Schedule
from trainer.training.ema import WeightAverage
from trainer.training.gradients import clip, gradients_of, total_norm
from trainer.training.precision import Precision
from trainer.utils.row_dropout import RowDropout, RowMasks
from trainer.utils.seeding import derive, seed_everything
from trainer.utils.torch_compat import is_saved_buffer, unsharded
from trainer.utils.validation import parameters_of

# A skipped step puts running statistics back. A larger buffer is too dear to copy at every step.
LARGEST_STATISTIC = 1 << 16  # elements


@dataclass(frozen=True)
class StepResult:
    """What a step found, over all ranks. With a weight of 0 there was nothing to learn."""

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


@dataclass(frozen=True)
class Choices:
    """How a run computes where its config says `auto`. Checkpoints keep these fields."""

    why_per_process: str | None
    draws_per_step: bool  # Every micro-batch of a step then starts from the same seed.
    why_padded: str | None

    @property
    def per_row(self) -> bool:
        return self.why_per_process is None

    @property
    def padding_free(self) -> bool:
        return self.why_padded is None


Steps = Iterator[tuple[RankBatch, StepResult]]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = parameters_of(type(optimizer).step).get("closure")
    return closure is not None and closure.default is closure.empty


@dataclass
class Stepper:
    engine: Engine
    loader: BatchLoader
    precision: Precision
    optimizer: Optimizer
    schedule: Schedule
    ema: WeightAverage | None
    clip_norm: float | None
    choices: Choices

    def __post_init__(self) -> None:
        self._row_dropout = RowDropout(self.engine.model) if self.choices.per_row else None
        self._parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._needs_closure = needs_closure(self.optimizer)
        # They are kept by owner and name, since a module may replace a buffer with a new tensor.
        self._statistics = [
            (module, name)
            for module in self.engine.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if is_saved_buffer(module, name) and buffer.numel() <= LARGEST_STATISTIC
        ]

    @contextmanager
    def steps(
        self,
        batches: Iterable[GlobalBatch],
        update: bool = True,
        while_loading: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Iterator[Steps]:
        """Yields an iterator that loads a global batch and takes its step at each `next`.

        Without `update`, a step only leaves the plain gradient of the loss in `.grad`.
        """

        def take_steps(loaded: Iterator[RankBatch]) -> Steps:
            while True:
                with while_loading():
                    batch = next(loaded, None)
                if batch is None:
                    return
                yield batch, self._step(batch) if update else self._plain_gradient(batch)

        with self.loader.load(batches) as loaded:
            yield take_steps(loaded)
        if not update:
            self._clear_gradients()

    def _step(self, batch: RankBatch) -> StepResult:
        statistics = [getattr(module, name).detach().clone() for module, name in self._statistics]
        result = self._clipped_gradient(batch)
        if result.skipped:
            # The schedule stands still, and running statistics forget the batch too.
            for (module, name), before in zip(self._statistics, statistics, strict=True):
                getattr(module, name).data = before
            return result
        if result.weight:
            self._update(batch, result)
        self.schedule.advance()
        return result

    def _plain_gradient(self, batch: RankBatch) -> StepResult:
        if weight := self._total_weight(batch):
            self._accumulate(batch, weight, scaled=False)
        return StepResult(weight)

    def _clipped_gradient(self, batch: RankBatch) -> StepResult:
        if not (weight := self._total_weight(batch)):
            return StepResult()
        loss = self._accumulate(batch, weight)
        with self.engine.using_weights("The task's penalty"):
            penalty = self._add_penalty()
        if not (gradients := gradients_of(self._parameters)):
            raise ConfigError("The task's loss does not depend on any trainable parameter.")
        self.precision.unscale(self.optimizer)

        # This is the step's one wait for the device.
        own_loss, norm, *penalties = torch.stack([loss, total_norm(gradients), *penalty]).tolist()
        (mean_loss,) = self.engine.world.sum([own_loss])
        clip(gradients, norm, self.clip_norm)
        return StepResult(weight, mean_loss, sum(penalties), norm)

    def _total_weight(self, batch: RankBatch) -> float:
        return self.engine.world.sum([sum(each.weight for each in batch.micro_batches)])[0]

    def _accumulate(self, batch: RankBatch, total_weight: float, scaled: bool = True) -> Tensor:
        """Runs the micro-batches, and returns this rank's part of the mean loss."""
        engine, world = self.engine, self.engine.world
        # A micro-batch without weight would give a loss of 0/0.
        micro_batches = [each for each in batch.micro_batches if each.weight]
        while len(micro_batches) < engine.micro_batches_needed(batch.most_micro_batches, True):
            micro_batches.append(self.loader.filler)

        self._clear_gradients()
        seed_everything(derive(self.loader.seed, "compute", batch.number, world.rank), world.device)
        parts: list[Tensor] = []
        for count, each in enumerate(micro_batches, start=1):
            with (
                engine.accumulating(last=count == len(micro_batches), filler=not each.weight),
                self._randomness_of(each, batch.number),
            ):
                with self.precision.autocast():
                    loss = _scalar(engine.loss(each.batch), "loss")
                part = loss if each.weight == total_weight else loss * (each.weight / total_weight)
                # DDP and FSDP average over the ranks, where a sum is wanted.
                self.precision.backward(part if world.size == 1 else part * world.size, scaled)
            parts.append(part.detach())
        return parts[0] if len(parts) == 1 else torch.stack(parts).sum()

    def _randomness_of(self, micro_batch: MicroBatch, step: int) -> AbstractContextManager[Any]:
        if self._row_dropout is None:
            return nullcontext()
        seed = derive(self.loader.seed, "dropout", step)
        if self.choices.draws_per_step:
            seed_everything(seed, self.engine.world.device)
        return self._row_dropout.using(RowMasks(seed, micro_batch.rows))

    def _add_penalty(self) -> list[Tensor]:
        """Every rank adds the whole penalty, after the gradients have been exchanged."""
        if (penalty := unsharded(self.engine.task.penalty(self.engine.model))) is None:
            return []
        if _scalar(penalty, "penalty", learns=False).requires_grad:
            self.precision.backward(penalty)
        return [penalty.detach().reshape(())]

    def _update(self, batch: RankBatch, result: StepResult) -> None:
        if self._needs_closure:
            known = [result]  # The first call asks for the gradient that is there already.

            def closure() -> Any:
                found = known.pop() if known else self._clipped_gradient(batch)
                return torch.tensor(found.loss + found.penalty, dtype=torch.float64)

            self.optimizer.step(closure)
        else:
            self.optimizer.step()
        with torch.no_grad(), self.engine.using_weights("The task's after_update"):
            self.engine.task.after_update(self.engine.model)
        if self.ema:
            self.ema.update()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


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
