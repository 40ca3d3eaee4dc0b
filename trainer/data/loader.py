"""Loads this process's micro-batches for each global batch, in line or in worker processes."""

import math
import pickle
import signal
import sys
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainer.data.microbatches import Rows, Splitter
from trainer.errors import ConfigError, DataError
from trainer.task import Task
from trainer.utils.batches import map_tensors
from trainer.utils.seeding import derive, seed_everything
from trainer.utils.signals import STOP_SIGNALS


@dataclass(frozen=True)
class MicroBatch:
    rows: Rows
    batch: Any
    weight: float


@dataclass(frozen=True)
class RankBatch:
    """This process's part of one global batch. The counts are over all processes."""

    number: int
    micro_batches: list[MicroBatch]
    most_passes: int  # in any one process
    rows: int
    tokens: int
    padded_tokens: int

    def pin_memory(self) -> "RankBatch":
        pinned = [replace(each, batch=map_tensors(_pin, each.batch)) for each in self.micro_batches]
        return replace(self, micro_batches=pinned)


@dataclass
class BatchLoader:
    """One split of a task's data."""

    task: Task
    split: str
    dataset: Any
    lengths: Rows | None
    splitter: Splitter
    seed: int
    rank: int
    workers: int
    pinned: bool

    def __len__(self) -> int:
        return len(self.dataset)

    def load(self, batches: Iterable[tuple[int, Rows]]) -> Generator[RankBatch]:
        """The shares of numbered global batches. Close it when done, which ends the workers."""
        if not self.workers:
            for job in batches:
                yield self[job].pin_memory() if self.pinned else self[job]
            return
        loader: Any = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=batches,
            collate_fn=_Packed,
            num_workers=self.workers,
            pin_memory=self.pinned,
            worker_init_fn=_leave_signals_to_the_parent,
            # Forking needs no pickling, so tasks defined in a notebook or a function work too.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        shares = iter(loader)
        try:
            yield from shares
        except KeyboardInterrupt:  # no waiting for the batches that they have in hand
            torch._C._remove_worker_pids(id(shares))
            shares._worker_pids_set = False
            for worker in shares._workers:
                worker.kill()
            raise
        finally:
            shares._shutdown_workers()

    def __getitem__(self, job: tuple[int, Rows]) -> RankBatch:
        number, rows = job
        plan = self.splitter.split(rows)
        seed_everything(derive(self.seed, "load", self.split, number, self.rank))
        micro_batches = self._collate(plan[self.rank])
        tokens = padded = 0
        if self.lengths is not None:
            tokens = int(self.lengths[rows].sum())
            padded = sum(len(part) * int(self.lengths[part].max()) for own in plan for part in own)
        return RankBatch(number, micro_batches, max(map(len, plan)), len(rows), tokens, padded)

    @cached_property
    def filler(self) -> MicroBatch:
        """A small batch with a finite loss, for a process that must run a pass but has no rows."""
        for start in range(0, len(self), 2):  # two rows, since BatchNorm cannot train on one
            (found,) = self._collate([np.arange(start, min(start + 2, len(self)))])
            if found.weight:
                return replace(found, weight=0.0)
        raise DataError(f"Every {self.split} row has weight 0, so there is nothing to learn from.")

    def _collate(self, parts: list[Rows]) -> list[MicroBatch]:
        micro_batches = []
        for part, batch in zip(parts, self._batches(parts), strict=True):
            weight = weigh(self.task, batch, len(part))
            if not 0 <= weight < math.inf:
                raise ConfigError(f"The task's weight method must give a count, not {weight}.")
            micro_batches.append(MicroBatch(part, batch, weight))
        return micro_batches

    def _batches(self, parts: list[Rows]) -> list[Any]:
        if self._in_memory:
            tensors, places = self._in_memory
            chosen = [torch.from_numpy(places[part]) for part in parts]
            return [[tensor.index_select(0, rows) for tensor in tensors] for rows in chosen]
        rows = iter(read_rows(self.dataset, [index for part in parts for index in part.tolist()]))
        return [self.task.collate(list(islice(rows, len(part)))) for part in parts]

    @cached_property
    def _in_memory(self) -> tuple[tuple[torch.Tensor, ...], Rows] | None:
        """Tensors from which a batch can be taken at once, and each row's place in them."""
        whole = self.dataset.dataset if type(self.dataset) is Subset else self.dataset
        if type(whole) is not TensorDataset or not _is_default(self.task.collate, Task.collate):
            return None
        if not all(each.is_cpu and each.layout is torch.strided for each in whole.tensors):
            return None
        places = np.arange(len(whole))
        if whole is not self.dataset:
            places = places[np.asarray(self.dataset.indices)]
        return whole.tensors, places


def weigh(task: Task, batch: Any, rows: int) -> float:
    """The default weight is the number of rows, which a batch's shape need not show."""
    return float(rows if _is_default(task.weight, Task.weight) else task.weight(batch))


def _is_default(method: Any, default: Any) -> bool:
    return getattr(method, "__func__", None) is default


def read_rows(dataset: Any, indices: list[int]) -> list[Any]:
    if indices and getattr(dataset, "__getitems__", None):
        return list(dataset.__getitems__(indices))
    return [dataset[index] for index in indices]


def _pin(tensor: torch.Tensor) -> torch.Tensor:
    can_be_pinned = tensor.is_cpu and tensor.layout is torch.strided
    return tensor.contiguous().pin_memory() if can_be_pinned else tensor


class _Packed:
    """A share that a worker has pickled, and that arrives as the share itself.

    The queue would pickle it in a thread that drops what fails, and the run would wait for ever.
    """

    def __init__(self, share: Any) -> None:
        try:
            self._packed = bytes(ForkingPickler.dumps(share))
        except (OSError, RuntimeError):  # no shared memory, or a TMPDIR too long for a socket
            self._packed = pickle.dumps(share)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._packed,)


def _leave_signals_to_the_parent(_: int) -> None:
    """A terminal or a scheduler signals every process, but the step still needs its rows."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
