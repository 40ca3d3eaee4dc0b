"""Several data sets as one, and the order in which their rows are taken, by weight."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trainer.data.lengths import LazyLengths, Lengths
from trainer.data.loader import rows_at
from trainer.data.microbatches import Rows
from trainer.data.permutation import shuffled_rows
from trainer.data.sampler import Sampler
from trainer.data.viewer import RowViewer, ShownRow
from trainer.utils.seeding import derive


class MixedRows:
    """The rows of one source after another's, in the order of their names."""

    wants_computed_order = True

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float],
        tokens: Mapping[str, int],
        lengths: Mapping[str, Lengths] | None = None,
    ) -> None:
        self.sources = dict(sorted(sources.items()))
        self.weights, self.tokens, self._lengths = weights, tokens, lengths
        edges = list(accumulate(map(len, self.sources.values()), initial=0))
        self.spans = dict(
            zip(self.sources, (range(*each) for each in pairwise(edges)), strict=True)
        )
        self._ends = np.array(edges[1:])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows: dict[int, Any] = {}
        for name, places, own in self._by_source(np.asarray(indices, np.int64)):
            rows |= zip(places.tolist(), rows_at(self.sources[name], own.tolist()), strict=True)
        return [rows[place] for place in range(len(indices))]

    def locate(self, index: int) -> tuple[str, int]:
        """A row's source, and its number there."""
        ((name, _, own),) = self._by_source(np.array([index]))
        return name, int(own[0])

    def first_in_turns(self, count: int) -> list[int]:
        """The first row of each source, then the second of each, and so on."""
        spans = self.spans.values()
        return [span[turn] for turn in range(count) for span in spans if turn < len(span)][:count]

    @property
    def lengths(self) -> LazyLengths | None:
        if self._lengths is None:
            return None
        longest = max(int(each.max()) for each in self._lengths.values())
        return LazyLengths(len(self), self._lengths_of, longest, sum(self.tokens.values()))

    def _lengths_of(self, rows: Rows) -> Rows:
        assert self._lengths
        lengths = np.empty(len(rows), np.int64)
        for name, places, own in self._by_source(rows):
            lengths[places] = self._lengths[name][own]
        return lengths

    def _by_source(self, rows: Rows) -> Iterator[tuple[str, Rows, Rows]]:
        """For each source among `rows`: where its rows are among them, and their numbers in it."""
        names, owners = list(self.sources), np.searchsorted(self._ends, rows, side="right")
        for owner in np.unique(owners):
            name, places = names[owner], np.flatnonzero(owners == owner)
            yield name, places, rows[places] - self.spans[name].start


class MixtureViewer(RowViewer):
    def __init__(self, rows: MixedRows, viewers: Mapping[str, RowViewer]) -> None:
        super().__init__(rows)
        self.viewers = viewers

    def first(self, count: int) -> Sequence[int]:
        """Those of each source."""
        spans = self.dataset.spans.items()
        return [span[index] for name, span in spans for index in self.viewers[name].first(count)]

    def source(self, index: int) -> str:
        name, own = self.dataset.locate(index)
        return self.viewers[name].source(own)

    def sequences(self, index: int) -> list[ShownRow]:
        name, own = self.dataset.locate(index)
        return self.viewers[name].sequences(own)

    def show(self, index: int) -> ShownRow:
        name, own = self.dataset.locate(index)
        return self.viewers[name].show(own)


@dataclass(frozen=True)
class MixPhase:
    """A stretch of a run with one set of weights. Checkpoints hold these very fields.

    The sources take turns as evenly as their weights allow. The first by name takes its share of
    the phase's places, the second its share of the places that are left, and so on. Checkpoints
    rely on this rule, so it must never change.
    """

    first_step: int
    start: int  # How many rows the run had seen before it.
    weights: dict[str, float]
    positions: dict[str, int]  # How many of those rows each source had given.

    @property
    def shares(self) -> dict[str, Fraction]:
        """They are exact, so that weights of 7 and 3 give the same rows as 0.7 and 0.3."""
        weights = {name: Fraction(str(weight)) for name, weight in sorted(self.weights.items())}
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def positions_after(self, rows_seen: int) -> dict[str, int]:
        """How many rows each source has given by then."""
        positions, places = dict(self.positions), rows_seen - self.start
        for name, part in self._parts_of_the_rest():
            taken = _taken(places, part)
            positions[name] += taken
            places -= taken
        return positions

    def deal(self, rows_seen: int, count: int) -> Iterator[tuple[str, Rows, Rows]]:
        """For each source, its places among the next `count` rows, and its position at each."""
        free, before = np.arange(count), rows_seen - self.start
        for name, part in self._parts_of_the_rest():
            turns = range(_taken(before, part), _taken(before + len(free), part))
            # A turn falls on the first place at which `_taken` counts it. Python's integers
            # cannot overflow, as NumPy's would.
            top, bottom = part.as_integer_ratio()
            own = [((2 * turn + 1) * bottom - 1) // (2 * top) - before for turn in turns]
            yield name, free[own], self.positions[name] + np.arange(turns.start, turns.stop)
            free, before = np.delete(free, own), before - turns.start

    def _parts_of_the_rest(self) -> Iterator[tuple[str, Fraction]]:
        rest = Fraction(1)
        for name, share in self.shares.items():
            if share:
                yield name, share / rest
                rest -= share


def _taken(places: int, part: Fraction) -> int:
    return math.floor(places * part + Fraction(1, 2))


@dataclass(frozen=True)
class MixtureSampler(Sampler):
    """Every batch is full. Each source goes through epochs of its own, each in a new order."""

    spans: Mapping[str, range] = field(default_factory=dict)  # Each source's row numbers.
    phases: Sequence[MixPhase] = ()

    @property
    def rows_per_step(self) -> int:
        return self.batch_size

    def batches(self, position: int) -> Iterator[Rows]:
        while True:
            rows = self._rows_between(position, position + self._rows_at_once)
            yield from rows.reshape(-1, self.batch_size)
            position += len(rows)

    def position_after(self, position: int, steps: int) -> int:
        return position + steps * self.batch_size

    def source_positions(self, position: int) -> dict[str, int]:
        return self._phase_at(position).positions_after(position)

    def source_epochs(self, position: int) -> dict[str, float]:
        positions = self.source_positions(position)
        return {name: positions[name] / len(span) for name, span in self.spans.items()}

    def _phase_at(self, position: int) -> MixPhase:
        return next(phase for phase in reversed(self.phases) if phase.start <= position)

    def _rows_between(self, start: int, end: int) -> Rows:
        rows = np.empty(end - start, np.int64)
        changes = [phase.start for phase in self.phases if start < phase.start < end]
        for first, stop in pairwise([start, *changes, end]):
            for name, places, positions in self._phase_at(first).deal(first, stop - first):
                span, seed = self.spans[name], derive(self.seed, "source", name)
                rows[first - start + places] = span.start + shuffled_rows(
                    positions, len(span), seed
                )
        return rows


def phases_with(
    weights: Mapping[str, float], earlier: Sequence[MixPhase], step: int, rows_seen: int
) -> list[MixPhase]:
    """The phases of a run that has taken `step` steps, and goes on with these weights."""
    phases = [phase for phase in earlier if phase.start < rows_seen]
    positions = phases[-1].positions_after(rows_seen) if phases else dict.fromkeys(weights, 0)
    new = MixPhase(step + 1, rows_seen, dict(weights), positions)
    return phases if phases and phases[-1].shares == new.shares else [*phases, new]
