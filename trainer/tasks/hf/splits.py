"""The training and validation rows, the latter from files of their own or held out."""

from collections.abc import Callable

import numpy as np

from trainer.data.cache import digest
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.hf.holdout import held_out
from trainer.tasks.hf.tokens import TokenRows
from trainer.utils.console import log
from trainer.utils.formatting import counted

DEFAULT_VAL_FRACTION = 0.1

Files = str | list[str]


class Splits:
    """Reads each split when it is first asked for. `prepare` tokenises a split's table."""

    def __init__(
        self,
        train: Files,
        val: Files | None,
        val_fraction: float | None,
        seed: int,
        prepare: Callable[[str, Table], TokenRows],
    ) -> None:
        self.train, self.val, self.seed, self.prepare = train, val, seed, prepare
        self.val_fraction = DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        self.held_out: str | None = None  # a checksum of which rows of which files
        self._must_match = False
        self._tables: dict[str, Table] = {}
        self._rows: dict[str, TokenRows | None] = {}

    def rows(self, split: str) -> TokenRows | None:
        if split not in self._rows:
            if self.val is None and self.val_fraction:
                self._hold_out()
            elif split == "train":
                self._rows[split] = self._read(split, self.train)
            else:
                self._rows[split] = None if self.val is None else self._read(split, self.val)
        return self._rows[split]

    def restore(self, held_out: str | None) -> None:
        """From here on, only the rows that a trained run held out can be held out."""
        self.held_out, self._must_match = held_out, True

    def largest_id(self) -> int:
        """Among the rows that have been read."""
        return max((rows.facts["largest_id"] for rows in self._rows.values() if rows), default=0)

    def fingerprint(self) -> dict[str, str]:
        train, val = self.rows("train"), self.rows("val")
        assert train
        return {
            "training data": train.checksum(),
            "validation data": val.checksum() if val else "none",
        }

    def describe(self, token_limit: int) -> dict[str, str]:
        facts = {}
        for split, title in (("train", "training tokens"), ("val", "validation tokens")):
            if rows := self._rows.get(split):
                lengths = rows.lengths
                facts[title] = (
                    f"{lengths.sum(dtype=np.int64):,} in {counted(len(rows), 'row')}"
                    f"{' held out' * (split == 'val' and self.val is None)} "
                    f"(mean {lengths.mean():.0f}, longest {lengths.max():,}); "
                    f"{rows.truncated.sum():,} truncated to {token_limit:,}"
                )
        return facts

    def _read(self, split: str, source: Files) -> TokenRows:
        table = Table(source, f"task.{split}", "train" if split == "train" else "validation")
        self._tables[split] = table
        if len(self._tables) == 2:  # a folder or a pattern easily takes in the validation file
            train, val = ({path.resolve() for path in t.files} for t in self._tables.values())
            if both := train & val:
                log.warning(
                    "%s is in both task.train and task.val, so the validation scores include rows "
                    "that were trained on.",
                    min(both),
                )
        return self.prepare(split, table)

    def _hold_out(self) -> None:
        rows = self._read("train", self.train)
        mask = held_out(len(rows), self.val_fraction, self.seed, rows.targets)
        if not mask.any():
            raise DataError(
                f"task.train has too few rows ({len(rows)}) to hold some out for validation. "
                "Give task.val, or do without: task.val_fraction=0."
            )
        checksum = digest([rows.facts["source"], rows.facts.get("classes"), mask.tobytes()])
        if self._must_match and checksum != self.held_out:
            raise DataError(
                "The rows that this run held out cannot be found again, because the training data, "
                "the seed or task.val_fraction has changed. Name the rows: task.val=FILE."
            )
        self.held_out = checksum
        self._rows = {"train": rows.select(~mask), "val": rows.select(mask)}
