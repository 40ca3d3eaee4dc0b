"""Which rows each step trains on. The position is a count of rows, so resuming is a seek."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from trainer.data.microbatches import Rows


@dataclass(frozen=True)
class Sampler:
    """Each epoch is a permutation drawn from (seed, epoch), and its last batch is simply short."""

    rows: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def batches(self, position: int) -> Iterator[Rows]:
        """The global batches that follow the first `position` rows, without end."""
        epoch, offset = divmod(position, self.rows)
        while True:
            order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
            for start in range(offset, self.rows, self.batch_size):
                yield order[start : start + self.batch_size]
            epoch, offset = epoch + 1, 0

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
