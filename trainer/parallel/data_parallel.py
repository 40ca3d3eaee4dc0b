"""DataParallel: one process that gives each GPU a portion of every micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.schema import Parallel
from trainer.data.loader import weigh
from trainer.errors import ConfigError
from trainer.parallel.engine import Engine
from trainer.task import JointTask, Task, loss_and_metrics
from trainer.utils.batches import to_device

Portions = list[tuple[Any, float]]  # Each GPU's batch and its weight.


def gpus_for(parallel: Parallel, device: torch.device) -> list[int]:
    """The GPUs that DataParallel would use, with the model's own first."""
    if parallel.name != "dp" or device.type != "cuda":
        return []
    return sorted(range(torch.cuda.device_count()), key=lambda index: index != device.index)


@dataclass(frozen=True)
class InPortions:
    """Collates as a task does, but for each GPU: only the task knows how to cut its batches."""

    task: Task
    gpus: int

    def collate(self, rows: list[Any]) -> Portions:
        cuts = np.array_split(np.arange(len(rows)), min(self.gpus, len(rows)))
        batches = [self.task.collate(rows[cut[0] : cut[-1] + 1]) for cut in cuts]
        weights = [weigh(self.task, b, len(cut)) for b, cut in zip(batches, cuts, strict=True)]
        return [(batch, weight) for batch, weight in zip(batches, weights, strict=True) if weight]

    def weight(self, portions: Portions) -> float:
        return sum(weight for _, weight in portions)


class DataParallelEngine(Engine):
    """Evaluation runs on the first GPU alone."""

    name = "dp"

    def start(self, compile: bool, varying_shapes: bool) -> None:
        if compile:
            raise ConfigError("parallel=dp cannot run a compiled model. Use parallel=ddp.")
        if isinstance(self.task, JointTask):
            raise ConfigError(
                "parallel=dp cannot train a loss that couples rows. Use parallel=ddp."
            )
        self._over_gpus = OverGpus(self._pass, gpus_for(self.parallel, self.world.device))

    def loss(self, batch: Portions) -> Any:
        kind = self.world.device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def own_loss(model: nn.Module, portion: Any) -> tuple[Tensor, dict[str, Tensor]]:
            with torch.autocast(kind, dtype, enabled):  # A new thread would fall back to fp16.
                loss, metrics = loss_and_metrics(self.task.loss(model, portion))
            loss = loss.float().reshape(1)
            return loss, {name: loss.new_tensor([float(x)]) for name, x in (metrics or {}).items()}

        def mean(values: Tensor) -> Tensor:
            return (values * values.new_tensor(weights)).sum() / sum(weights)

        portions, weights = zip(*batch, strict=True)
        losses, metrics = self._over_gpus(own_loss, portions)
        means = {name: mean(values) for name, values in metrics.items()}
        return (mean(losses), means) if means else mean(losses)


class OverGpus(nn.DataParallel):
    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any]) -> Any:
        use, portions = inputs
        devices = [torch.device(self.src_device_obj.type, index) for index in device_ids]
        placed = [(use, to_device(*pair)) for pair in zip(portions, devices, strict=False)]
        return placed, [{}] * len(placed)
