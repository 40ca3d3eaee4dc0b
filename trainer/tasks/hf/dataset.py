"""The rows to train on, to validate on (from files of their own or held out), and to predict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from trainer.data.cache import digest
from trainer.data.lengths import MOST_ROWS_STORED
from trainer.data.permutation import Selection, computed_hold_out
from trainer.data.rows import ColumnRequest, Row, TooFewRows
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.hf.columns import ColumnUse, OptionalColumn
from trainer.tasks.hf.older_runs import OlderRun
from trainer.tasks.hf.preparation import Preparation
from trainer.tasks.hf.preprocessor import Preprocessor, TrainingFacts
from trainer.tasks.hf.pretokenised import rows_of_token_files
from trainer.tasks.hf.token_rows import TokenRows
from trainer.tasks.hf.tokens import in_batches
from trainer.utils.console import log, progress
from trainer.utils.formatting import counted

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(eq=False)
class Splits:
    """Reads each split when it is first asked for."""

    preprocessor: Preprocessor
    header: list[str] | None
    train: str | list[str]
    val: str | list[str] | None
    val_fraction: float
    seed: int
    test: str | list[str] | None = None
    older_run: OlderRun | None = None  # `preprocessor` is then the released one.
    computed: bool = False  # Nothing is then held for each row, however few there are.
    # A source of a mixture also has these.
    section: str = "task"  # Its keys are under this one.
    shared_facts: TrainingFacts = None  # What a survey of all sources' training rows found.

    def __post_init__(self) -> None:
        self.held_out: Any = None  # It is a checksum of which rows of which files.
        self._restored: Mapping[str, Any] = {}
        self._tables: dict[str, Table] = {}
        self._rows: dict[str, TokenRows | None] = {}

    def rows(self, split: str) -> TokenRows | None:
        if split not in self._rows:
            if split == "test":
                self._rows[split] = None if self.test is None else self._read(split, self.test)
            elif self.val is None and self.val_fraction:
                self._hold_out()
            elif split == "train":
                self._rows[split] = self._read(split, self.train)
            else:
                self._rows[split] = None if self.val is None else self._read(split, self.val)
        return self._rows[split]

    def preprocessors(self) -> list[Preprocessor]:
        """A mixture has one for each source."""
        return [self.preprocessor]

    def training_rows(self) -> TokenRows:
        rows = self.rows("train")
        assert rows
        return rows

    def training_facts(self) -> Mapping[str, Any]:
        """What the survey of the training rows found. A checkpoint's assets stand in for it."""
        return self._restored or self.training_rows().facts

    def class_counts(self) -> list[int]:
        """How many training rows each class has."""
        rows = self.training_rows()
        assert rows.targets is not None
        return list(np.bincount(rows.targets, minlength=len(rows.facts["classes"])).tolist())

    def restore(self, assets: Mapping[str, Any]) -> None:
        """From here on, only the rows that a trained run held out can be held out."""
        self.held_out, self._restored = assets["held_out"], assets

    def largest_id(self) -> int:
        """Among the rows that have been read."""
        return max((rows.facts["largest_id"] for rows in self._rows.values() if rows), default=0)

    def fingerprint(self) -> dict[str, str]:
        train, val = self.training_rows(), self.rows("val")
        return {
            "training data": train.checksum(),
            "validation data": val.checksum() if val else "none",
        }

    def source_checksum(self) -> str | None:
        """Of the training files, if they have been read, apart from the tokens made of them."""
        rows = self._rows.get("train")
        return digest(rows.facts["source"]) if rows else None

    def describe(self) -> dict[str, str]:
        facts = {}
        for split, title in SPLIT_NAMES.items():
            if rows := self._rows.get(split):
                lengths = rows.lengths
                origin = " held out" if split == "val" and self.val is None else ""
                about = "about " if isinstance(rows.selection, Selection) else ""
                facts[f"{title} tokens"] = (
                    f"{about}{lengths.sum():,} in {counted(len(rows), 'row')}{origin} "
                    f"(mean {lengths.mean():.0f}, longest {lengths.max():,}); "
                    f"{rows.truncated:,} truncated to {self.preprocessor.token_limit:,}"
                )
        return facts

    def _read(self, split: str, files: str | list[str]) -> TokenRows:
        table = Table(files, f"{self.section}.{split}", "validation" if split == "val" else split)
        self._warn_of_shared_files(split, table)
        self._tables[split] = table
        self.preprocessor.check_model()
        training = self.shared_facts if split == "train" else self.training_facts()
        return self._open(table, training)

    def _warn_of_shared_files(self, split: str, table: Table) -> None:
        """A folder or a pattern easily takes in another split's file."""
        own = {path.resolve() for path in table.files}
        for other, known in self._tables.items():
            if other != split and (both := own & {path.resolve() for path in known.files}):
                first, second = (each for each in SPLIT_NAMES if each in (split, other))
                use = "were trained on" if first == "train" else "chose the best checkpoint"
                log.warning(
                    "%s is in both task.%s and task.%s, so the %s scores include rows that %s.",
                    *(min(both), first, second, SPLIT_NAMES[second], use),
                )

    def _open(self, table: Table, training: TrainingFacts) -> TokenRows:
        if not self.older_run and (rows := rows_of_token_files(table, self.preprocessor)):
            return rows
        rows = Preparation(table, self.header, self.preprocessor, training, self.older_run).rows()
        is_large = len(rows) > MOST_ROWS_STORED and not self.older_run
        return replace(rows, wants_computed_order=self.computed or is_large)

    def _hold_out(self) -> None:
        rows = self._read("train", self.train)
        can_be_computed = rows.targets is None and rows.store.rows_stand_alone and len(rows) > 1
        choose = self._compute if rows.wants_computed_order and can_be_computed else self._draw
        chosen, identity = choose(rows)
        self._settle_hold_out(digest([rows.facts["source"], rows.facts.get("classes"), identity]))
        self._rows |= {split: rows.select(selection) for split, selection in chosen.items()}

    def _settle_hold_out(self, checksum: str) -> None:
        if self._restored and checksum != self.held_out:
            raise DataError(
                "The rows that this run held out cannot be found again, because the training data, "
                "the seed or task.val_fraction has changed. Name the rows: task.val=FILE."
            )
        self.held_out = checksum

    def _compute(self, rows: TokenRows) -> tuple[Mapping[str, Any], Any]:
        """The rows of each split, and what identifies those that are held out."""
        chosen = computed_hold_out(len(rows), self.val_fraction, self.seed)
        return chosen, astuple(chosen["val"])

    def _draw(self, rows: TokenRows) -> tuple[Mapping[str, Any], Any]:
        # The rows of one conversation stay together. Blocks of packed text stand alone.
        owners = rows.indices if self.preprocessor.reads_documents else rows.examples
        distinct, owner_of_row = np.unique(owners, return_inverse=True)
        chosen = held_out(len(distinct), self.val_fraction, self.seed, rows.targets)
        if not chosen.any():
            raise TooFewRows(
                f"task.train has too few rows ({len(distinct)}) to hold some out for validation. "
                "Give task.val, or do without: task.val_fraction=0."
            )
        mask = chosen[owner_of_row]
        return {"train": ~mask, "val": mask}, chosen.tobytes()


def held_out(rows: int, fraction: float, seed: int, targets: np.ndarray | None) -> np.ndarray:
    """A mask of about `fraction` of the rows, with each class or range of values in proportion.

    Integer targets are classes, and each of them keeps a row to train on.
    """
    random = np.random.default_rng(seed)
    order = random.permutation(rows)
    if targets is not None:
        order = order[np.argsort(targets[order], kind="stable")]
    # Evenly spaced picks from rows sorted by target give each target its share, to within one.
    count = min(max(round(rows * fraction), 1), rows - 1)
    picks = (np.arange(count) * rows + random.integers(rows)) // max(count, 1)
    mask = np.zeros(rows, bool)
    mask[order[picks]] = True
    if targets is not None and targets.dtype.kind == "i":
        for lost in np.setdiff1d(targets[mask], targets[~mask]):
            mask[np.argmax(targets == lost)] = False
    return mask


def rows_to_predict(
    path: str, request: ColumnRequest, optional: Sequence[OptionalColumn] = ()
) -> Iterator[list[Row]]:
    table, columns = Table(path, "--input", "test"), ColumnUse(request.columns, optional)
    total = 0
    for row in table.rows(request):
        total += 1
        if optional:
            columns.add(row)
    for name, setting, *_ in columns.missing():
        log.warning("%s has no column %r, which %s names.", path, name, setting)
    for note in request.notes:
        log.info("%s: %s", table.key, note)
    with progress("Predicting", total) as advance:
        for rows in in_batches(table.rows(request)):
            yield rows
            advance(len(rows))
