"""How a model is run: in one process, replicated, or sharded. The task always sees it bare."""

from torch import nn

from trainer.distributed import World
from trainer.engines.replicated import Replicated
from trainer.engines.scattered import Scattered, gpus_for
from trainer.engines.single import Engine
from trainer.settings import Parallel
from trainer.task import Task
from trainer.terminal import log

__all__ = ["Engine", "make_engine"]


def make_engine(task: Task, model: nn.Module, world: World, parallel: Parallel) -> Engine:
    if world.size > 1 and parallel.name == "fsdp":
        from trainer.engines.sharded import Sharded  # FSDP is slow to import

        return Sharded(task, model, world, parallel)
    if world.size > 1:
        return Replicated(task, model, world, parallel)
    if len(gpus_for(parallel, world.device)) > 1:
        return Scattered(task, model, world, parallel)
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
