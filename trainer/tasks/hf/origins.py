"""Which line of which file each tokenised row comes from."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainer.data.rows import Row

PLACE = np.dtype([("file", "<i4"), ("line", "<i8"), ("spans_lines", "?")])


class OriginList(NamedTuple):
    """Of a batch of rows from users' files, each of which becomes one example."""

    names: list[str]
    places: np.ndarray  # Each is a `PLACE`, whose file points into the names.

    @classmethod
    def of(cls, rows: list[Row]) -> "OriginList":
        names: dict[str, int] = {}
        places = [
            (names.setdefault(row.origin.name, len(names)), row.number, row.spans_lines)
            for row in rows
        ]
        return cls(list(names), np.array(places, PLACE))


class BlockStarts:
    """Follows a stream of tokens that is cut into blocks, and notes where each block starts."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._line_breaks = cache(lambda token: tokenizer.decode([token]).count("\n"))
        self._size, self._tokens, self._examples = size, 0, 0
        self._starts: list[tuple[int, int]] = []

    def add(self, ids: list[int], spans_lines: bool) -> None:
        """Takes the tokens of the next example."""
        lines = counted = 0
        for start in range(-self._tokens % self._size, len(ids), self._size):
            if spans_lines:
                lines += sum(map(self._line_breaks, ids[counted:start]))
                counted = start
            self._starts.append((self._examples, lines))
        self._tokens += len(ids)
        self._examples += 1

    def take(self, blocks: int) -> tuple[list[int], list[int]]:
        """The `examples` and `lines_below` of the next blocks."""
        taken, self._starts = self._starts[:blocks], self._starts[blocks:]
        return [example for example, _ in taken], [lines for _, lines in taken]
