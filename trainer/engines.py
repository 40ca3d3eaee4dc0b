"""The released names of two exports that now live in `trainer.parallel`."""

from trainer.parallel.engine import Engine
from trainer.parallel.selection import make_engine

__all__ = ["Engine", "make_engine"]
