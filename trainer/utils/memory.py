"""Keeps the freeing of memory from slowing a run."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_MMAP_THRESHOLD = -3  # It is from glibc's malloc.h.


@contextmanager
def collected_rarely() -> Iterator[None]:
    """For imports, whose million lasting objects the collector would search again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 1_000_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def keep_freed_memory() -> None:
    """Stops glibc from returning a step's memory to the system, only to fault it in again.

    It keeps twice the size of the largest block, up to 32 MB, that it has seen freed. Larger
    models teach it that by themselves.
    """
    bytes(31 << 20)


def return_freed_memory() -> None:
    """Has glibc give each block of a megabyte or more back to the system as soon as it is freed.

    Otherwise the holes that gathered weights leave in the heap can add up to the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)


def trim_heap() -> None:
    """Has glibc give back, this once, the free pages between the blocks that are in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
