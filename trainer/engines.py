"""How a model is run: in one process, replicated, or sharded. The task always sees it bare."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from trainer.batches import to_device
from trainer.blocks import repeated_blocks
from trainer.distributed import World
from trainer.settings import Parallel
from trainer.task import Task


class TaskPass(nn.Module):
    """The module that torch's engines wrap: its forward pass is the task's use of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, use: Callable[[nn.Module, Any], Any], batch: Any) -> Any:
        return use(self.model, batch)


class Engine:
    """One process on one device."""

    name = "single"

    def __init__(self, task: Task, model: nn.Module, world: World, parallel: Parallel) -> None:
        """Places the model. Build the optimizer after this, and then call `start`."""
        self.task, self.world, self.parallel = task, world, parallel
        self.model = self._place(model)
        self._training_pass: nn.Module = TaskPass(self.model)

    def start(self, compile: bool, varying_shapes: bool) -> None:
        if compile:
            # Dynamic from the start, as every micro-batch may have a shape of its own.
            self._training_pass.compile(dynamic=varying_shapes or None)

    def loss(self, batch: Any) -> Tensor:
        loss: Tensor = self._training_pass(self.task.loss, to_device(batch, self.world.device))
        return loss

    def evaluate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        return self.task.evaluate(self.model, to_device(batch, self.world.device))

    def least_passes(self, most_passes: int, training: bool) -> int:
        """How many passes this process must run, even without rows, to keep up with the others."""
        return 0

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Encloses one forward and backward pass. Gradients are exchanged only in the `last`."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def own_part(self, key: str, saved: Tensor) -> Tensor:
        """What this process keeps of a checkpoint's tensor."""
        return saved

    def _place(self, model: nn.Module) -> nn.Module:
        return model.to(self.world.device)


class Replicated(Engine):
    """DistributedDataParallel: a whole model in each process."""

    name = "ddp"

    def _place(self, model: nn.Module) -> nn.Module:
        if self.world.device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self._syncs_in_forward = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())
        return super()._place(model)

    def start(self, compile: bool, varying_shapes: bool) -> None:
        super().start(compile, varying_shapes)
        self._training_pass = self._ddp = nn.parallel.DistributedDataParallel(
            self._training_pass,
            find_unused_parameters=self.parallel.find_unused,
            gradient_as_bucket_view=True,
        )

    def least_passes(self, most_passes: int, training: bool) -> int:
        return (most_passes if self._syncs_in_forward else 1) if training else 0

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._ddp.no_sync()

    def evaluating(self) -> AbstractContextManager[Any]:
        for buffer in self.model.buffers():  # running statistics as the checkpoint will have them
            dist.broadcast(buffer, src=0)
        return nullcontext()


class Sharded(Engine):
    """FSDP2: each process holds a part of every weight, gradient and optimizer state."""

    name = "fsdp"

    def __init__(self, task: Task, model: nn.Module, world: World, parallel: Parallel) -> None:
        from torch.distributed.fsdp import fully_shard

        self.task, self.world, self.parallel, self.model = task, world, parallel, model
        mesh = dist.init_device_mesh(world.device.type, (world.size,))
        self._root: Any = TaskPass(model)
        self._units = [*repeated_blocks(model).values(), self._root]
        for unit in self._units:
            fully_shard(unit, mesh=mesh)
        self._training_pass = self._root
        self._parameters = dict(model.named_parameters())

    def evaluate(self, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        result: Any = self._root(self.task.evaluate, to_device(batch, self.world.device))
        return result[0], result[1]

    def least_passes(self, most_passes: int, training: bool) -> int:
        return most_passes

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        try:
            yield
        finally:
            for unit in self._units:  # without a backward pass, the root would stay gathered
                unit.reshard()

    def own_part(self, key: str, saved: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        name = key.split("/")[1] if key.startswith("state/") else key
        like: Any = self._parameters.get(name)
        if like is None or like.shape != saved.shape:
            return saved
        return distribute_tensor(saved, like.device_mesh, like.placements, src_data_rank=None)


def make_engine(task: Task, model: nn.Module, world: World, parallel: Parallel) -> Engine:
    if world.size == 1:
        return Engine(task, model, world, parallel)
    return (Sharded if parallel.name == "fsdp" else Replicated)(task, model, world, parallel)
