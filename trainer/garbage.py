"""Keeps the garbage collector from slowing the start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collected_rarely() -> Iterator[None]:
    """For imports, whose million lasting objects the collector would search again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 1_000_000) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
