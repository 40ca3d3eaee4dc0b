"""Which line of which file each tokenised row comes from."""

from array import array
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.rows import Row


class OriginWriter:
    """Sees the rows of a split's files, each of which becomes one example."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._places = array("i")

    def add(self, row: Row) -> None:
        self._places.extend((self._names.setdefault(row.origin.name, len(self._names)), row.number))

    def write(self, folder: Path) -> list[str]:
        """Returns the names of the files, for `Origins`."""
        np.save(folder / "places.npy", np.asarray(self._places).reshape(-1, 2))
        return list(self._names)


@dataclass
class Origins:
    folder: Path
    names: list[str]

    @cached_property
    def examples(self) -> np.ndarray:
        return np.load(self.folder / "examples.npy")

    def place(self, row: int) -> str:
        file, line = np.load(self.folder / "places.npy", mmap_mode="r")[self.examples[row]]
        below = np.load(self.folder / "lines_below.npy", mmap_mode="r")[row]
        return f"{self.names[file]}:{line + below}"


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
