"""Tells a failed allocation from other errors, and frees what the failed work held."""

import gc
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from trainer.data.microbatches import Cap
from trainer.errors import TrainingFailed
from trainer.utils.console import log

T = TypeVar("T")

# These come as a plain RuntimeError, from the CPU's allocator, C++, CUDA's libraries and MPS.
_FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|(CUDA|HIP)( driver)? error: out of memory|CU[A-Z]+_(STATUS_)?ALLOC(ATION)?_FAILED"
    r"|MPS backend out of memory|Invalid buffer size: "
)


class RanOutOfMemory(TrainingFailed):
    """Memory ran out, and this process cannot go on with smaller micro-batches."""

    state_is_whole = False  # It is as the last step left it, so it may be saved.
    caps_for_restart: dict[str, Cap] | None = None  # These are by split, if a restart needs them.


@dataclass(frozen=True)
class Shortage:
    """What is kept of a failed allocation. The error itself would keep the pass's tensors alive."""

    message: str


def attempt(work: Callable[[], T]) -> T | Shortage:
    """Does `work`. If memory runs out, frees what it held. Any other error passes through."""
    try:
        return work()
    except Exception as error:
        if not (cause := failed_allocation(error)):
            raise
        traceback.clear_frames(error.__traceback__)  # Formatting it needs memory too.
        log.debug("%s", traceback.format_exc())
        shortage = Shortage(str(cause).partition("\n")[0] or type(cause).__name__)
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
    return shortage


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """The error or its cause, if that says that memory ran out."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return error
        if isinstance(error, RuntimeError) and _FAILED_ALLOCATION.search(str(error)):
            return error
        error = error.__cause__
    return None
