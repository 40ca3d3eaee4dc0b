"""Which rows each step trains on. The position is a count of rows, so resuming is a seek."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.data.lengths import MOST_ROWS_STORED
from trainer.data.microbatches import Rows
from trainer.data.permutation import shuffled_rows

ROWS_COMPUTED_AT_ONCE = 4096


def needs_computed_order(dataset: Any) -> bool:
    """For a new run. A data set of any size can ask, with `wants_computed_order = True`."""
    asks = getattr(dataset, "wants_computed_order", None) is True
    return asks or len(dataset) > MOST_ROWS_STORED


@dataclass(frozen=True)
class Sampler:
    """Each epoch is a permutation drawn from (seed, epoch), and its last batch is simply short."""

    rows: int
    batch_size: int
    seed: int
    computed: bool = False  # An epoch's order is then worked out piece by piece, and never stored.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    @property
    def rows_per_step(self) -> int:
        return min(self.batch_size, self.rows)

    def source_positions(self, position: int) -> dict[str, int]:
        """In a mixture, how many of the first `position` rows each source gives."""
        return {}

    def source_epochs(self, position: int) -> dict[str, float]:
        return {}

    def batches(self, position: int) -> Iterator[Rows]:
        """The global batches that follow the first `position` rows, without end."""
        while True:
            rows = self._rows_from(position)
            for start in range(0, len(rows), self.batch_size):
                yield rows[start : start + self.batch_size]
            position += len(rows)

    def _rows_from(self, position: int) -> Rows:
        """The rows of some whole batches."""
        epoch, offset = divmod(position, self.rows)
        if not self.computed:
            return np.random.default_rng([self.seed, epoch]).permutation(self.rows)[offset:]
        count = min(self._rows_at_once, self.rows - offset)
        return shuffled_rows(position + np.arange(count), self.rows, self.seed)

    @property
    def _rows_at_once(self) -> int:
        return math.ceil(ROWS_COMPUTED_AT_ONCE / self.batch_size) * self.batch_size

    def rows_in(self, epochs: float) -> int:
        return max(1, math.ceil(round(epochs * self.rows, 6)))

    def steps_between(self, position: int, end: int) -> int:
        """How many steps it takes from `position` until at least `end` rows are seen."""
        if end <= position:
            return 0
        first_epoch_end = min(end, (position // self.rows + 1) * self.rows)
        whole_epochs, rest = divmod(end - first_epoch_end, self.rows)
        first = math.ceil((first_epoch_end - position) / self.batch_size)
        return first + whole_epochs * self.steps_per_epoch + math.ceil(rest / self.batch_size)

    def position_after(self, position: int, steps: int) -> int:
        """How many rows have been seen after this many more steps."""
        epoch_end = (position // self.rows + 1) * self.rows
        if steps < (left := self.steps_between(position, epoch_end)):
            return position + steps * self.batch_size
        epochs, steps = divmod(steps - left, self.steps_per_epoch)
        return epoch_end + epochs * self.rows + steps * self.batch_size
