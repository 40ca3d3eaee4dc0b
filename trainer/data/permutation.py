"""Orders and hold-outs that are computed for the rows in hand, so they take no memory per row.

Checkpoints rely on these very numbers, so the arithmetic here must never change.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainer.data.loader import rows_at
from trainer.data.microbatches import Rows
from trainer.utils.seeding import derive, mix_bits

ROUNDS = 12  # Four would do for many rows, but a few rows need more to be shuffled evenly.
_ROWS_SEARCHED_AT_ONCE = 4096


def shuffled_rows(positions: ArrayLike, rows: int, seed: int) -> Rows:
    """The row at each position of an endless order, in which each epoch is a new permutation."""
    epochs, offsets = np.divmod(np.asarray(positions, np.int64), rows)
    return _permute(offsets, rows, _keys(seed, epochs))


@dataclass(frozen=True)
class Selection:
    """Some of `total` rows: the places from `start` to `stop` of one permutation of them all."""

    total: int
    seed: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, indices: ArrayLike) -> Rows:
        """The number that each of these rows has among all rows."""
        chosen = np.asarray(indices, np.int64)
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < len(self):
            raise IndexError(f"There are only {len(self)} rows.")
        return shuffled_rows(chosen.reshape(-1) + self.start, self.total, self.seed).reshape(
            chosen.shape
        )

    def first(self, count: int) -> list[int]:
        """The indices of the `count` selected rows that come first among all rows."""
        found: list[int] = []
        for start in range(0, self.total, _ROWS_SEARCHED_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_SEARCHED_AT_ONCE, self.total))
            keys = _keys(self.seed, np.zeros_like(rows))
            places = _permute(rows, self.total, keys, backwards=True)
            found += (places[(self.start <= places) & (places < self.stop)] - self.start).tolist()
            if len(found) >= count:
                break
        return found[:count]


def computed_hold_out(rows: int, fraction: float, seed: int) -> dict[str, Selection]:
    """The rows of "train" and of "val", of two or more. A smaller fraction's are among these."""
    count, key = min(max(round(rows * fraction), 1), rows - 1), derive(seed, "hold out")
    return {"train": Selection(rows, key, count, rows), "val": Selection(rows, key, 0, count)}


@dataclass(frozen=True)
class SelectedRows:
    """A part of any data set, as torch's `Subset` is, but without a list of its rows."""

    dataset: Any
    selection: Selection

    wants_computed_order = True

    def __len__(self) -> int:
        return len(self.selection)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return rows_at(self.dataset, self.selection[indices].tolist())


def _keys(seed: int, epochs: Rows) -> NDArray[np.uint64]:
    return mix_bits(mix_bits(np.array([seed], np.uint64)) + epochs.astype(np.uint64))


def _permute(values: Rows, size: int, keys: NDArray[np.uint64], backwards: bool = False) -> Rows:
    """Maps each value below `size` to another, by the permutation that its key stands for.

    A Feistel network permutes a grid that is barely larger than `size`. A value that lands beyond
    `size` goes through it again (Black and Rogaway 2002, Ciphers with Arbitrary Finite Domains).
    """
    width = math.isqrt(size - 1) + 1
    sides = np.uint64(-(-size // width)), np.uint64(width)
    result, outside = values.astype(np.uint64), np.arange(len(values))
    while len(outside):
        halves, own_keys = list(np.divmod(result[outside], sides[1])), keys[outside]
        for turn in reversed(range(ROUNDS)) if backwards else range(ROUNDS):
            changed, side = turn % 2, sides[turn % 2]
            shift = mix_bits(own_keys + halves[1 - changed] + np.uint64(turn << 32)) % side
            halves[changed] = (halves[changed] + (side - shift if backwards else shift)) % side
        result[outside] = halves[0] * sides[1] + halves[1]
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)
