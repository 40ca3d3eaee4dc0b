"""Under FSDP all ranks must gather the same weights in the same order.

Where they do not, torch hangs or mixes up weights of the same size. These checks say so first.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer.errors import ConfigError
from trainer.parallel.world import World
from trainer.utils.torch_compat import ITEM, TorchDispatchMode, is_collective

AS_ONE_BLOCK = (
    "Add parallel.per_block=false to gather the whole model for each pass, or use parallel=ddp."
)
_END = -1


class BlockOrder:
    """The order in which a pass calls the blocks.

    The ranks compare their first pass. After that each compares with its own first, for free.
    """

    def __init__(self, world: World, blocks: Mapping[str, nn.Module]) -> None:
        self._world, self._names = world, [*blocks, "the end of the pass"]
        self._first: dict[bool, list[int]] = {}  # One is for training and one for evaluation.
        self._expected: list[int] | None = None
        self._taken: list[int] | None = None  # It is None outside a forward pass.
        self._refusal: str | None = None
        for index, block in enumerate(blocks.values()):
            visit = torch.compiler.disable(partial(self._visit, index))
            block.register_forward_pre_hook(visit, prepend=True)

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Encloses a forward pass."""
        training = torch.is_grad_enabled()
        self._expected, self._taken = self._first.get(training), []
        yield
        self._visit(_END)
        self._first[training], self._taken = self._taken, None

    @contextmanager
    def forbidden(self, refusal: str) -> Iterator[None]:
        """Encloses code that may call no block."""
        self._refusal = refusal
        yield
        self._refusal = None

    def _visit(self, index: int, *_: Any) -> None:
        if self._refusal:
            raise ConfigError(self._refusal)
        if self._taken is None:  # The backward pass is recomputing a block.
            return
        expected = self._expected
        if not (expected[len(self._taken)] == index if expected else self._world.agree(index)):
            raise ConfigError(
                "FSDP needs every pass to call the same blocks in the same order, and this model's "
                f"passes part ways at {self._names[index]}. {AS_ONE_BLOCK}"
            )
        self._taken.append(index)


class ShardArithmetic(TorchDispatchMode):
    """Encloses the user's code that computes with shards.

    Unless it is `in_step`, one rank might do so while the others do not.
    """

    def __init__(self, world: World, who: str, in_step: bool) -> None:
        super().__init__()
        self._world, self._who, self._in_step = world, who, in_step

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types and func is ITEM:
            # weight.norm().item() would be the norm of this rank's shard, without a word.
            self._check(communicating=True)
            return args[0].full_tensor().item()
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and calls back with the local operations.
        if is_collective(func):
            self._check(communicating=True)
        return func(*args, **kwargs or {})

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if error is None:
            self._check(communicating=False)

    def _check(self, communicating: bool) -> None:
        if not (self._in_step or self._world.agree(communicating)):
            raise ConfigError(
                f"{self._who} computes with the weights in some processes only, but under FSDP "
                "that needs every process's shard. Compute in all of them, and let run.is_main "
                "guard only the writing."
            )
