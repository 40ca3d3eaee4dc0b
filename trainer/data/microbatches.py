"""Cuts a step's rows into micro-batches for each process. Any cut gives the same gradient."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]

# What one more pass costs, in tokens. A GPU needs far larger passes to be kept busy.
PASS_COST = {"cpu": 100.0, "mps": 1000.0, "cuda": 4000.0}


@dataclass(frozen=True)
class Splitter:
    """A pure function of the rows and the config, never of timings, so that resumes stay exact."""

    processes: int = 1
    passes: int = 1  # per process, where rows are not cut by length
    lengths: Rows | None = None  # of every row of the data set, to cut by length
    pass_cost: float = 0.0
    max_tokens: int | None = None

    def split(self, rows: Rows) -> list[list[Rows]]:
        """Each process's micro-batches. None is empty, so a process may have none."""
        if self.lengths is None:
            return [_evenly(share, self.passes) for share in _shares(rows, self.processes)]
        rows = rows[np.argsort(-self.lengths[rows], kind="stable")]
        shares = _balance(rows, self.lengths[rows].tolist(), self.processes)
        return [self._cut(share, self.lengths[share]) for share in shares]

    def _cut(self, rows: Rows, lengths: Rows) -> list[Rows]:
        """Minimises padded tokens plus `pass_cost` per pass, for rows sorted longest first."""
        if not len(rows):
            return []
        # Only a cut between two different lengths saves padding.
        edges = np.flatnonzero(np.diff(lengths, prepend=-1, append=-1))
        widths = np.maximum(lengths[edges[:-1]], 1)
        fit = (
            np.maximum(self.max_tokens // widths, 1) if self.max_tokens else widths * 0 + len(rows)
        )
        cheapest, came_from = np.zeros(len(edges)), [0] * len(edges)
        for end in range(1, len(edges)):
            counts = edges[end] - edges[:end]
            passes = -(-counts // fit[:end])
            costs = cheapest[:end] + counts * widths[:end] + passes * self.pass_cost
            came_from[end] = int(costs.argmin())
            cheapest[end] = costs[came_from[end]]

        batches: list[Rows] = []
        end = len(edges) - 1
        while end:
            start = came_from[end]
            run = rows[edges[start] : edges[end]]
            batches[:0] = _evenly(run, -(-len(run) // fit[start]))
            end = start
        return batches


def _shares(rows: Rows, count: int) -> list[Rows]:
    return [rows] if count == 1 else np.array_split(rows, count)


def _evenly(rows: Rows, count: int) -> list[Rows]:
    return [part for part in _shares(rows, count) if len(part)]


def _balance(rows: Rows, lengths: Sequence[int], processes: int) -> list[Rows]:
    """Gives each row, longest first, to the process with the fewest tokens so far."""
    if processes == 1:
        return [rows]
    loads = [(0, rank) for rank in range(processes)]
    owners = np.empty(len(rows), np.int64)
    for index, length in enumerate(lengths):
        tokens, owners[index] = loads[0]
        heapq.heapreplace(loads, (tokens + max(length, 1), loads[0][1]))
    return [rows[owners == rank] for rank in range(processes)]
