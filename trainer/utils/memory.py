"""Keeps the freeing of memory from slowing a run, and measures its peak."""

import ctypes
import gc
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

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


def peak_resident_memory() -> int:
    """In bytes. It is 0 on Windows, which does not tell without a further library."""
    return _own_peak() if _has_inherited_peak() else _peak_in_rusage()


@cache
def _has_inherited_peak() -> bool:
    """On Linux the quick figure starts at that of the process which launched this one."""
    return _peak_in_rusage() > 1.01 * _own_peak() > 0


def _peak_in_rusage() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _own_peak() -> int:
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return 0
