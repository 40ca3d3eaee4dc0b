"""Picks the engine: one process, DDP, FSDP or DataParallel. The task sees the model bare."""

from collections.abc import Mapping

import torch
from torch import nn

from trainer.config.schema import Parallel
from trainer.parallel.data_parallel import DataParallelEngine, gpus_for
from trainer.parallel.ddp import DDPEngine
from trainer.parallel.engine import Engine
from trainer.parallel.world import World
from trainer.task import Task
from trainer.utils.console import log


def is_sharding(parallel: Parallel, world: World) -> bool:
    return world.size > 1 and parallel.name == "fsdp"


def make_engine(
    task: Task,
    model: nn.Module,
    world: World,
    parallel: Parallel,
    casts: Mapping[str, torch.dtype] | None = None,
) -> Engine:
    """`casts` names the weights that a pass uses only in a lower precision, with that precision."""
    if is_sharding(parallel, world):
        from trainer.parallel.fsdp import FSDPEngine  # FSDP is slow to import.

        return FSDPEngine(task, model, world, parallel, casts or {})
    if world.size > 1:
        return DDPEngine(task, model, world, parallel)
    if len(gpus_for(parallel, world.device)) > 1:
        return DataParallelEngine(task, model, world, parallel)
    if parallel.name == "dp":
        log.warning(
            "parallel=dp needs several GPUs, so this run trains on %s alone, with the same result. "
            "For several CPU processes, use parallel=ddp parallel.nproc=N.",
            world.device,
        )
    elif parallel.name in ("ddp", "fsdp") and parallel.nproc is None:
        log.warning(
            "parallel=%s has only one process, so it trains as parallel=single does, with the same "
            "result. For more, add parallel.nproc=N or start it with torchrun or srun.",
            parallel.name,
        )
    return Engine(task, model, world, parallel)
