"""The rows to train on, to validate on (from files of their own or held out), and to predict."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cache import cached, digest
from trainer.data.rows import ColumnRequest, MissingColumn, Row, TooFewRows
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.hf.columns import ColumnUse, OptionalColumn
from trainer.tasks.hf.older_runs import OlderRun
from trainer.tasks.hf.origins import OriginWriter
from trainer.tasks.hf.preprocessor import Preprocessor, TrainingFacts
from trainer.tasks.hf.source import ModelSource, quiet
from trainer.tasks.hf.tokens import TokenRows, in_batches, write_tokens
from trainer.utils.console import log, progress
from trainer.utils.formatting import counted

# This is part of every cache key. Raise it whenever the same file would be prepared differently.
PREPARATION_VERSION = 3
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
    older_run: OlderRun | None = None  # `preprocessor` is then the released one.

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

    def source_checksum(self) -> str | None:
        """Of the training files, if they have been read, apart from the tokens made of them."""
        rows = self._rows.get("train")
        return digest(rows.facts["source"]) if rows else None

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
        return _cached_rows(table, self.header, self.preprocessor, training, self.older_run)

    def _hold_out(self) -> None:
        rows = self._read("train", self.train)
        # The rows of one conversation stay together. Blocks of packed text stand alone.
        owners = rows.indices if self.preprocessor.reads_documents else rows.examples
        distinct, owner_of_row = np.unique(owners, return_inverse=True)
        chosen = held_out(len(distinct), self.val_fraction, self.seed, rows.targets)
        if not chosen.any():
            raise TooFewRows(
                f"task.train has too few rows ({len(distinct)}) to hold some out for validation. "
                "Give task.val, or do without: task.val_fraction=0."
            )
        checksum = digest([rows.facts["source"], rows.facts.get("classes"), chosen.tobytes()])
        if self._restored and checksum != self.held_out:
            raise DataError(
                "The rows that this run held out cannot be found again, because the training data, "
                "the seed or task.val_fraction has changed. Name the rows: task.val=FILE."
            )
        self.held_out, mask = checksum, chosen[owner_of_row]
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
    table: Table,
    header: list[str] | None,
    preprocessor: Preprocessor,
    training: TrainingFacts,
    older_run: OlderRun | None,
) -> TokenRows:
    form = [type(preprocessor).__name__, preprocessor.columns, preprocessor.cache_key(training)]
    form += [preprocessor.optional_columns, older_run is not None]
    tokenizer = [preprocessor.source.tokenizer_identity, preprocessor.token_limit]
    key = digest([PREPARATION_VERSION, table.identity, header, form, tokenizer])
    request = ColumnRequest(preprocessor.columns, header, documents=preprocessor.reads_documents)
    request.rows_in_documents = older_run is None
    request.all_cells = preprocessor.reports_unused_columns
    prepare = partial(_prepare, table, request, preprocessor, training, older_run)
    try:
        folder = cached(f"rows-{key}", prepare)
    except MissingColumn as error:
        raise MissingColumn(f"{error}{preprocessor.missing_column_advice}") from None
    rows = TokenRows.open(folder)
    if training is None:
        preprocessor.adopt(rows.facts)

    def renamed(text: str) -> str:
        """The same content may have been prepared under another name."""
        for then, now in zip(rows.facts["files"], table.files, strict=True):
            if text == then or text.startswith((f"{then},", f"{then}:", f"{then} ")):
                return text.replace(then, str(now), 1)
        return text

    for note in rows.facts["notes"]:
        log.info("%s: %s", table.key, renamed(note))
    for warning in rows.facts["warnings"]:
        log.warning("%s: %s", table.key, renamed(warning))
    rows.origins.names = [renamed(name) for name in rows.origins.names]
    return rows


def _prepare(
    table: Table,
    request: ColumnRequest,
    preprocessor: Preprocessor,
    training: TrainingFacts,
    older_run: OlderRun | None,
    folder: Path,
) -> None:
    # Reading is far quicker than tokenising, so a bad last row is reported without a wait.
    total = blank = 0
    empty_so_far = set(range(len(request.columns)))
    origins = OriginWriter()
    columns = ColumnUse(request.columns, preprocessor.optional_columns)

    def checked() -> Iterator[Row]:
        nonlocal total, blank
        with progress(f"Checking {table.key}", None) as advance:
            for row in table.rows(request):
                preprocessor.example(row)
                origins.add(row)
                if request.all_cells:
                    columns.add(row)
                if older_run:
                    older_run.compare(row)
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
    columns.check(table.key)
    if empty_so_far:
        name, setting = request.columns[min(empty_so_far)]
        raise DataError(
            f"{table.key} holds no text in the column {name!r}. Check the file and {setting}."
        )
    if blank:
        request.note(f"{blank:,} of {total:,} rows have an empty text")
    warnings, notes = columns.unused(advise=not older_run)
    request.notes += notes
    if training is None:
        preprocessor.adopt(facts)

    def examples() -> Iterator[list[Any]]:
        with progress(f"Tokenising {table.key}", total) as advance:
            for batch in in_batches(table.rows(request)):
                yield [preprocessor.example(row) for row in batch]
                advance(len(batch))

    with quiet():
        facts |= write_tokens(
            folder, preprocessor.tokenise(examples()), _unknown_id(preprocessor.source)
        )
    warnings += preprocessor.take_warnings()
    if not facts["rows"]:
        why = f" ({'; '.join(warnings)})" if warnings else ""
        raise DataError(f"{table.key} holds no text{why}. Check the file and the column's name.")
    if older_run:
        warnings += older_run.take_warnings()
        facts["content"] = facts["content_by_batch"]  # Its fingerprint is the released one too.
    if (share := facts["unknown"] / facts["tokens"]) > NOTABLE_UNKNOWN_SHARE:
        request.note(f"{share:.1%} of the tokens stand for text that the tokenizer lacks")
    files = [str(path) for path in table.files]
    notes = [note for note in request.notes if note not in request.warned]
    warnings += sorted(request.warned)
    facts |= {"notes": notes, "files": files, "source": table.identity}
    facts |= {"warnings": warnings, "origins": origins.write(folder)}
    (folder / "facts.json").write_text(json.dumps(facts))


def _unknown_id(source: ModelSource) -> int | None:
    """The token for text that the tokenizer lacks, unless it has other roles too."""
    number = source.tokenizer.unk_token_id
    return None if number in (source.tokenizer.eos_token_id, source.pad_id) else number


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def rows_to_predict(
    path: str, request: ColumnRequest, optional: Sequence[OptionalColumn] = ()
) -> Iterator[list[Row]]:
    table, columns = Table(path, "--input", "test"), ColumnUse(request.columns, optional)
    total = 0
    for row in table.rows(request):
        total += 1
        if optional:
            columns.add(row)
    for name, setting, _ in columns.missing():
        log.warning("%s has no column %r, which %s names.", path, name, setting)
    for note in request.notes:
        log.info("%s: %s", table.key, note)
    with progress("Predicting", total) as advance:
        for rows in in_batches(table.rows(request)):
            yield rows
            advance(len(rows))
