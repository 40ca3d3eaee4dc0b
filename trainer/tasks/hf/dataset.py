"""The rows to train on, to validate on (from files of their own or held out), and to predict."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cache import cached, digest
from trainer.data.rows import ColumnRequest, MissingColumn, Row
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.hf.preprocessor import Preprocessor, TrainingFacts
from trainer.tasks.hf.source import ModelSource, quiet
from trainer.tasks.hf.tokens import TokenRows, in_batches, write_tokens
from trainer.utils.console import log, progress
from trainer.utils.formatting import counted

# This is part of every cache key. Raise it whenever the same file would be prepared differently.
PREPARATION_VERSION = 2
NOTABLE_UNKNOWN_SHARE = 0.005


@dataclass(eq=False)
class Splits:
    """Reads each split when it is first asked for."""

    preprocessor: Preprocessor
    header: list[str] | None
    train: str | list[str]
    val: str | list[str] | None
    val_fraction: float
    seed: int

    def __post_init__(self) -> None:
        self.held_out: str | None = None  # It is a checksum of which rows of which files.
        self._restored: Mapping[str, Any] = {}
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

    def training_rows(self) -> TokenRows:
        rows = self.rows("train")
        assert rows
        return rows

    def training_facts(self) -> Mapping[str, Any]:
        """What the survey of the training rows found. A checkpoint's assets stand in for it."""
        return self._restored or self.training_rows().facts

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

    def describe(self) -> dict[str, str]:
        facts = {}
        for split, title in (("train", "training tokens"), ("val", "validation tokens")):
            if rows := self._rows.get(split):
                lengths = rows.lengths
                origin = " held out" if split == "val" and self.val is None else ""
                facts[title] = (
                    f"{lengths.sum(dtype=np.int64):,} in {counted(len(rows), 'row')}{origin} "
                    f"(mean {lengths.mean():.0f}, longest {lengths.max():,}); "
                    f"{rows.truncated.sum():,} truncated to {self.preprocessor.token_limit:,}"
                )
        return facts

    def _read(self, split: str, files: str | list[str]) -> TokenRows:
        table = Table(files, f"task.{split}", "train" if split == "train" else "validation")
        self._tables[split] = table
        if len(self._tables) == 2:  # A folder or a pattern easily takes in the validation file.
            train, val = ({path.resolve() for path in t.files} for t in self._tables.values())
            if both := train & val:
                log.warning(
                    "%s is in both task.train and task.val, so the validation scores include rows "
                    "that were trained on.",
                    min(both),
                )
        self.preprocessor.check_model()
        training = None if split == "train" else self.training_facts()
        return _cached_rows(table, self.header, self.preprocessor, training)

    def _hold_out(self) -> None:
        rows = self._read("train", self.train)
        mask = held_out(len(rows), self.val_fraction, self.seed, rows.targets)
        if not mask.any():
            raise DataError(
                f"task.train has too few rows ({len(rows)}) to hold some out for validation. "
                "Give task.val, or do without: task.val_fraction=0."
            )
        checksum = digest([rows.facts["source"], rows.facts.get("classes"), mask.tobytes()])
        if self._restored and checksum != self.held_out:
            raise DataError(
                "The rows that this run held out cannot be found again, because the training data, "
                "the seed or task.val_fraction has changed. Name the rows: task.val=FILE."
            )
        self.held_out = checksum
        self._rows = {"train": rows.select(~mask), "val": rows.select(mask)}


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


def _cached_rows(
    table: Table, header: list[str] | None, preprocessor: Preprocessor, training: TrainingFacts
) -> TokenRows:
    form = [type(preprocessor).__name__, preprocessor.columns, preprocessor.cache_key(training)]
    tokenizer = [preprocessor.source.tokenizer_identity, preprocessor.token_limit]
    key = digest([PREPARATION_VERSION, table.identity, header, form, tokenizer])
    request = ColumnRequest(preprocessor.columns, header, documents=preprocessor.reads_documents)
    try:
        folder = cached(f"rows-{key}", partial(_prepare, table, request, preprocessor, training))
    except MissingColumn as error:
        raise MissingColumn(f"{error}{preprocessor.missing_column_advice}") from None
    rows = TokenRows.open(folder)
    for note in rows.facts["notes"]:
        # The same content may have been prepared under another name.
        for then, now in zip(rows.facts["files"], table.files, strict=True):
            note = note.replace(then, str(now), 1) if note.startswith(then) else note
        log.info("%s: %s", table.key, note)
    return rows


def _prepare(
    table: Table,
    request: ColumnRequest,
    preprocessor: Preprocessor,
    training: TrainingFacts,
    folder: Path,
) -> None:
    # Reading is far quicker than tokenising, so a bad last row is reported without a wait.
    total = blank = 0
    empty_so_far = set(range(len(request.columns)))

    def checked() -> Iterator[Row]:
        nonlocal total, blank
        with progress(f"Checking {table.key}", None) as advance:
            for row in table.rows(request):
                preprocessor.example(row)
                total += 1
                empty = [index for index, value in enumerate(row.values) if _is_blank(value)]
                if empty:
                    blank += 1
                empty_so_far.intersection_update(empty)
                if total % 1000 == 0:
                    advance(1000)
                yield row

    rows = checked()
    facts = preprocessor.survey(rows, folder, training)
    for _ in rows:  # The survey need not have read them all.
        pass
    if empty_so_far:
        name, setting = request.columns[min(empty_so_far)]
        raise DataError(
            f"{table.key} holds no text in the column {name!r}. Check the file and {setting}."
        )
    if blank:
        request.note(f"{blank:,} of {total:,} rows have an empty text")

    def examples() -> Iterator[list[Any]]:
        with progress(f"Tokenising {table.key}", total) as advance:
            for batch in in_batches(table.rows(request)):
                yield [preprocessor.example(row) for row in batch]
                advance(len(batch))

    with quiet():
        facts |= write_tokens(
            folder, preprocessor.tokenise(examples()), _unknown_id(preprocessor.source)
        )
    if not facts["rows"]:
        raise DataError(f"{table.key} holds no text. Check the file and the column's name.")
    if (share := facts["unknown"] / facts["tokens"]) > NOTABLE_UNKNOWN_SHARE:
        request.note(f"{share:.1%} of the tokens stand for text that the tokenizer lacks")
    files = [str(path) for path in table.files]
    facts |= {"notes": request.notes, "files": files, "source": table.identity}
    (folder / "facts.json").write_text(json.dumps(facts))


def _unknown_id(source: ModelSource) -> int | None:
    """The token for text that the tokenizer lacks, unless it has other roles too."""
    number = source.tokenizer.unk_token_id
    return None if number in (source.tokenizer.eos_token_id, source.pad_id) else number


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def rows_to_predict(path: str, request: ColumnRequest) -> Iterator[list[Row]]:
    table = Table(path, "--input", "test")
    total = sum(1 for _ in table.rows(request))
    for note in request.notes:
        log.info("%s: %s", table.key, note)
    with progress("Predicting", total) as advance:
        for rows in in_batches(table.rows(request)):
            yield rows
            advance(len(rows))
