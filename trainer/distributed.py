"""The processes of one run, and how they agree. With one process, every call is trivial."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.errors import ConfigError, TrainerError, TrainingFailed
from trainer.precision import choose_device
from trainer.settings import Config

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Small values travel over gloo even on GPUs, where reading them would stall the device.
    control: Any = None
    # The checkpoint thread has a group of its own, so its calls never interleave with the loop's.
    saving: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> Sequence[float]:
        return values if self.size == 1 else self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> Sequence[float]:
        return values if self.size == 1 else self._reduce(values, dist.ReduceOp.MAX)

    def gather(self, value: T, group: Any = None) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=group or self.control)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Does `work` in the main process alone, and gives all its result or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (TrainerError, TrainingFailed) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.control)
        result: T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result

    def _reduce(self, values: Sequence[float], how: Any) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, how, group=self.control)
        return tensor.tolist()


def under_launcher() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


@contextmanager
def join(config: Config) -> Iterator[World]:
    """Joins the processes that a launcher started, if any."""
    size = int(os.environ["WORLD_SIZE"]) if under_launcher() else 1
    if size == 1:
        yield World(choose_device(config.device))
        return
    if config.parallel.name in ("single", "dp"):
        raise ConfigError(
            f"parallel={config.parallel.name} is one process, but the launcher started {size}. "
            "Use parallel=ddp, or no launcher."
        )
    device = choose_device(config.device, int(os.environ.get("LOCAL_RANK", 0)))
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    control, saving = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
    yield World(device, dist.get_rank(), size, control, saving)
    if ours:
        dist.destroy_process_group()
