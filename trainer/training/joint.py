"""Splits a step whose loss couples its rows (Gao et al. 2021, arXiv 2101.06983).

All micro-batches are encoded, the loss is taken over the encodings of all ranks, and its gradient
with respect to them is kept. Each micro-batch then backpropagates its own part of that gradient.
Only the first keeps its activations from the encoding, so the others are computed twice.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.loader import MicroBatch
from trainer.data.microbatches import Rows
from trainer.errors import ConfigError
from trainer.parallel.engine import Engine
from trainer.task import JointTask, loss_alone, loss_and_metrics
from trainer.utils.memory import trim_heap
from trainer.utils.seeding import seed_everything

Encodings = dict[str, Tensor]

# What a step keeps of each pass leaves holes in the heap, which add up over many passes.
PASSES_BETWEEN_TRIMS = 8


class JointStep:
    """Stands in for the task's loss in one step. Call it on each micro-batch, in their order."""

    def __init__(
        self, engine: Engine, micro_batches: Sequence[MicroBatch], step_rows: Rows, seed: int
    ) -> None:
        assert isinstance(engine.task, JointTask)
        self._engine, self._task, self._seed = engine, engine.task, seed
        self._micro_batches, self._step_rows = micro_batches, step_rows
        self._later: list[Encodings] = []
        self._calls = 0

    def encode_later_ones(
        self, around: Callable[[MicroBatch], AbstractContextManager[Any]]
    ) -> None:
        """Encodes all but the first, without gradients. Each must draw as its second pass will."""
        for number, each in enumerate(self._micro_batches[1:], start=1):
            with torch.no_grad(), self._engine.evaluating(), around(each):
                self._later.append(_detached(self._encode(number)))

    def __call__(self, micro_batch: MicroBatch) -> tuple[Tensor, Mapping[str, Any]]:
        """Has the value of the step's loss, and the gradient of this micro-batch's part of it."""
        number, self._calls = self._calls, self._calls + 1
        encodings = self._encode(number)
        learning = {name: each for name, each in encodings.items() if each.requires_grad}
        if not learning:
            raise ConfigError("The task's encode_rows does not depend on any trainable parameter.")
        if number == 0:
            self._differentiate([_detached(encodings), *self._later])
        # The caller weights each micro-batch by its share, which the gradient has in it already.
        factor = self._total_weight / micro_batch.weight if micro_batch.weight else 0.0
        places, products = self._places[number], []
        for name, each in learning.items():
            gradient = self._gradients[name][places] * factor if factor else torch.zeros_like(each)
            products.append((each * gradient).sum())
        product = torch.stack(products).sum()
        return self._loss + (product - product.detach()), self._metrics

    def _encode(self, number: int) -> Encodings:
        micro_batch = self._micro_batches[number]
        if (number + 1) % PASSES_BETWEEN_TRIMS == 0 and self._engine.world.device.type == "cpu":
            trim_heap()
        return checked(self._engine.encode_rows(micro_batch.batch), len(micro_batch.rows))

    def _differentiate(self, own: list[Encodings]) -> None:
        world, pairs = self._engine.world, zip(self._micro_batches, own, strict=True)
        real = [(each.rows, each.weight, encoded) for each, encoded in pairs if each.weight]
        if world.size > 1:
            real = [(rows, weight, _on(torch.device("cpu"), each)) for rows, weight, each in real]
        by_rank = world.gather(real)
        rows, weights, parts = zip(*(each for of_rank in by_rank for each in of_rank), strict=True)
        gathered_rows, self._total_weight = np.concatenate(rows), sum(weights)
        if len(gathered_rows) != len(self._step_rows):
            raise ConfigError("Every row of a JointTask counts. Remove the task's weight method.")

        # A step may hold one row twice, so both lists are sorted to pair their entries.
        place_in_step = np.empty(len(gathered_rows), np.int64)
        place_in_step[gathered_rows.argsort(kind="stable")] = self._step_rows.argsort(kind="stable")
        start = sum(len(each[0]) for of_rank in by_rank[: world.rank] for each in of_rank)
        self._places = []
        for each in self._micro_batches:
            end = start + (len(each.rows) if each.weight else 0)
            self._places.append(torch.from_numpy(place_in_step[start:end]))
            start = end

        order = torch.from_numpy(place_in_step.argsort())
        whole = {name: each[order] for name, each in _on(world.device, _joined(parts)).items()}
        leaves = {name: x.requires_grad_() for name, x in whole.items() if x.is_floating_point()}
        seed_everything(self._seed, world.device)  # Every rank must draw alike in the loss.
        with torch.autocast(world.device.type, enabled=False):
            loss, metrics = loss_and_metrics(self._task.joint_loss(dict(whole)))
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ConfigError(
                "The task's joint_loss must be one number in a tensor, computed from the encodings."
            )
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        self._gradients = dict(zip(leaves, gradients, strict=True))
        self._loss, self._metrics = loss.detach().reshape(()), metrics or {}


def checked(encodings: Any, rows: int) -> Encodings:
    """What `encode_rows` gave, in at least single precision."""
    if not isinstance(encodings, Mapping) or not all(
        isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in encodings.values()
    ):
        raise ConfigError(
            "The task's encode_rows must give a dict of tensors with an entry per row."
        )
    return {
        name: each.float() if each.dtype in (torch.float16, torch.bfloat16) else each
        for name, each in encodings.items()
    }


def mean_joint_loss(
    task: JointTask, encodings: Mapping[str, Tensor], rows_per_step: int, device: torch.device
) -> float:
    """The validation loss: the rows are taken in their order, as many at a time as a step has."""
    rows, total = len(next(iter(encodings.values()))), 0.0
    for start in range(0, rows, rows_per_step):
        group = {name: each[start : start + rows_per_step] for name, each in encodings.items()}
        with torch.no_grad():
            loss = loss_alone(task.joint_loss(_on(device, group)))
        total += float(loss) * min(rows_per_step, rows - start)
    return total / rows


def shares_of_joint_loss(task: JointTask, rows: list[Encodings]) -> list[tuple[float, float]]:
    """For each row, how much the summed loss falls without it, and its encodings' gradient norm."""
    whole, count = _joined(rows), len(rows)
    leaves = [each.requires_grad_() for each in whole.values() if each.is_floating_point()]
    total = count * loss_alone(task.joint_loss(dict(whole)))
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    norms = torch.cat([each.reshape(count, -1) for each in gradients], dim=1).norm(dim=1).tolist()
    shares = []
    for row in range(count):
        others = {name: each.detach()[torch.arange(count) != row] for name, each in whole.items()}
        rest = float(loss_alone(task.joint_loss(others))) if count > 1 else 0.0
        is_to_blame = math.isfinite(total.item()) or math.isfinite(rest)
        shares.append(total.item() - (count - 1) * rest if is_to_blame else 0.0)
    return list(zip(shares, norms, strict=True))


def row_wise_loss(task: Any, model: Any, batch: Any) -> Tensor:
    """The task's loss. For a JointTask it is a stand-in, which tests the encodings alone."""
    if not isinstance(task, JointTask):
        loss: Tensor = loss_alone(task.loss(model, batch))
        return loss
    means = []
    for each in task.encode_rows(model, batch).values():
        if each.is_floating_point():
            flat = each.reshape(len(each), -1).float()
            direction = torch.arange(flat.shape[1], device=flat.device).cos()
            means.append((flat * direction).sum(1).mean())
    return torch.stack(means).sum()


def _joined(parts: Sequence[Encodings]) -> Encodings:
    shapes = [{name: each.shape[1:] for name, each in part.items()} for part in parts]
    if any(each != shapes[0] for each in shapes):
        raise ConfigError(
            "The task's encode_rows gave other names or shapes for another micro-batch. Pad each "
            "encoding to a size that does not depend on the batch."
        )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _detached(encodings: Encodings) -> Encodings:
    """Copies, because a view would keep the whole of a pass's output alive."""
    return {name: each.detach().clone() for name, each in encodings.items()}


def _on(device: torch.device, encodings: Encodings) -> Encodings:
    return {name: each.to(device) for name, each in encodings.items()}
