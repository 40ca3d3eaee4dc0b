"""The lengths of rows, for data sets that are too large to keep a number for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.errors import ConfigError

# Up to this many rows, a run keeps arrays with an entry for each: an epoch's order, the lengths.
MOST_ROWS_STORED = 10**8
SAMPLED_LENGTHS = 2048


@dataclass(frozen=True)
class LazyLengths:
    """Stands in for an array of lengths, and looks up only those that are asked for."""

    count: int
    read: Callable[[NDArray[np.int64]], Any]  # It takes row numbers, and gives their lengths.
    # Where these are not given, they are estimated from a sample of the rows.
    longest: int | None = None
    total: int | None = None

    @classmethod
    def of(cls, lengths: Any) -> "LazyLengths":
        """For an array, which may be memory-mapped, or anything else with `len` and `[i]`."""
        if isinstance(lengths, np.ndarray):
            return cls(len(lengths), lengths.__getitem__)
        return cls(len(lengths), _OneByOne(lengths))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        lengths = np.asarray(self.read(rows), np.int64)
        if lengths.shape != rows.shape or lengths.min(initial=0) < 0:
            raise ConfigError("The task's lengths must give a count for each row.")
        return lengths

    def max(self) -> int:
        return int(self._sample.max()) if self.longest is None else self.longest

    def mean(self) -> float:
        return float(self._sample.mean()) if self.total is None else self.total / self.count

    def sum(self) -> int:
        return round(self.mean() * self.count) if self.total is None else self.total

    @cached_property
    def _sample(self) -> NDArray[np.int64]:
        count = min(self.count, SAMPLED_LENGTHS)
        return self[np.random.default_rng(0).choice(self.count, count, replace=False)]


@dataclass(frozen=True)
class _OneByOne:
    lengths: Any

    def __call__(self, rows: NDArray[np.int64]) -> list[int]:
        return [int(self.lengths[row]) for row in rows.tolist()]


Lengths = NDArray[np.int64] | LazyLengths
