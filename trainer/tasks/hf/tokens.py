"""Tokenised rows: written once as an Arrow file, then memory-mapped."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from trainer.data.cache import digest
from trainer.data.rows import Row
from trainer.tasks.hf.origins import Origins
from trainer.utils.console import log
from trainer.utils.formatting import counted

ROWS_PER_BATCH = 1000
CHARACTERS_PER_BATCH = 500_000
TOKEN_COLUMNS = ("input_ids", "labels")  # The others hold small numbers that describe the tokens.
IGNORED = -100  # The label of a position that has no loss.

TokenRow = dict[str, Any]


class Tokens(NamedTuple):
    """A batch of rows: each column has a list of numbers for each row."""

    columns: dict[str, Sequence[Sequence[int]]]
    truncated: Sequence[bool]
    # For each row, the number of the example in which it starts, counted over the whole split,
    # and how many lines below that example's first. By default, each example is one row.
    examples: Sequence[int] | None = None
    lines_below: Sequence[int] | None = None


def write_tokens(folder: Path, batches: Iterable[Tokens], unknown_id: int | None) -> dict[str, Any]:
    """Writes the rows in constant memory, but for 13 bytes each. Returns facts about them."""
    import pyarrow as pa

    content, largest_id, unknown = xxhash.xxh3_128(), 0, 0
    lengths, truncated = array("i"), array("b")
    examples, lines_below = array("i"), array("i")
    # Unlike `content`, these do not depend on where the batches end, and so on the file's format.
    by_column: dict[tuple[str, str], Any] = defaultdict(xxhash.xxh3_128)
    writer = None
    with (folder / "rows.arrow").open("wb") as file:
        for batch in batches:
            columns, row_lengths = {}, np.zeros(len(batch.truncated), np.int32)
            for name, rows in batch.columns.items():
                offsets = np.cumsum([0, *map(len, rows)], dtype=np.int32)
                kind = np.int32 if name in TOKEN_COLUMNS else np.int8
                values = np.fromiter(chain.from_iterable(rows), kind, offsets[-1])
                columns[name] = pa.ListArray.from_arrays(offsets, values)
                content.update(offsets.tobytes() + values.tobytes())
                by_column[name, "lengths"].update(np.diff(offsets).tobytes())
                by_column[name, "values"].update(values.tobytes())
                if name in TOKEN_COLUMNS:
                    row_lengths += np.diff(offsets)
                    largest_id = max(largest_id, int(values.max(initial=0)))
                    unknown += 0 if unknown_id is None else int((values == unknown_id).sum())
            record = pa.record_batch(columns)
            writer = writer or pa.ipc.new_stream(file, record.schema)
            writer.write_batch(record)
            examples.extend(batch.examples or range(len(lengths), len(lengths) + len(row_lengths)))
            lines_below.extend(batch.lines_below or [0] * len(row_lengths))
            lengths.frombytes(row_lengths.tobytes())
            truncated.extend(batch.truncated)
        if writer:
            writer.close()
    np.save(folder / "lengths.npy", np.asarray(lengths))
    np.save(folder / "truncated.npy", np.asarray(truncated, bool))
    np.save(folder / "examples.npy", np.asarray(examples))
    np.save(folder / "lines_below.npy", np.asarray(lines_below))
    counts = {"rows": len(lengths), "tokens": sum(lengths), "unknown": unknown}
    whole = digest([each.hexdigest() for each in by_column.values()])
    checksums = {"content": whole, "content_by_batch": content.hexdigest()}
    return counts | checksums | {"largest_id": largest_id}


@dataclass(frozen=True)
class TokenRows:
    """The rows of a prepared folder, or some of them."""

    table: Any
    facts: dict[str, Any]
    indices: np.ndarray  # They point into the table. The arrays below have an entry for each.
    lengths: np.ndarray
    truncated: np.ndarray
    targets: np.ndarray | None  # Each is a class or a number.
    origins: Origins  # Its arrays have an entry for each row of the table.

    @classmethod
    def open(cls, folder: Path) -> "TokenRows":
        from datasets import Dataset

        table = Dataset.from_file(str(folder / "rows.arrow")).with_format("arrow")
        targets = folder / "targets.npy"
        facts = json.loads((folder / "facts.json").read_text())
        return cls(
            table,
            facts,
            np.arange(len(table), dtype=np.int32),
            np.load(folder / "lengths.npy"),
            np.load(folder / "truncated.npy"),
            np.load(targets) if targets.exists() else None,
            Origins(folder, facts["origins"]),
        )

    def select(self, mask: np.ndarray) -> "TokenRows":
        return replace(
            self,
            indices=self.indices[mask],
            lengths=self.lengths[mask],
            truncated=self.truncated[mask],
            targets=None if self.targets is None else self.targets[mask],
        )

    @property
    def examples(self) -> np.ndarray:
        """For each row, the number of the example in which it starts."""
        return self.origins.examples[self.indices]

    def place(self, index: int) -> str:
        """Where a row comes from, as FILE:LINE."""
        return self.origins.place(int(self.indices[index]))

    def checksum(self) -> str:
        """Of the tokens and labels, so a file that was only saved another way has the same."""
        targets = b"" if self.targets is None else self.targets.tobytes()
        return digest([self.facts["content"], self.indices.tobytes(), targets])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> TokenRow:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[TokenRow]:
        if not len(indices):
            return []
        chosen = np.asarray(indices)
        table = self.table[self.indices[chosen].tolist()]
        columns: dict[str, Any] = {}
        for name in table.column_names:
            lists = table[name].combine_chunks()
            values = lists.values.to_numpy()
            columns[name] = [values[a:b] for a, b in pairwise(lists.offsets.to_pylist())]
        if self.targets is not None:
            columns["labels"] = self.targets[chosen]
        return as_rows(columns)


def as_rows(columns: dict[str, Any]) -> list[TokenRow]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def pad(rows: Sequence[Sequence[int]], filler: int, left: bool = False) -> Tensor:
    """The rows as one int64 matrix, as wide as the longest."""
    real = _real_positions(rows, left)
    matrix = np.full(real.shape, filler, np.int64)
    matrix[real] = np.concatenate(rows)
    return torch.from_numpy(matrix)


def model_inputs(ids: Sequence[Sequence[int]], pad_id: int, left: bool = False) -> TokenRow:
    mask = torch.from_numpy(_real_positions(ids, left).astype(np.int64))
    return {"input_ids": pad(ids, pad_id, left), "attention_mask": mask}


def _real_positions(rows: Sequence[Sequence[int]], left: bool) -> np.ndarray:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    places = np.arange(lengths.max())
    return (places[::-1] if left else places) < lengths[:, None]


def report_truncation(rows: int, length: int) -> None:
    if rows:
        log.warning("%s truncated to %d tokens.", counted(rows, "input"), length)


def in_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Groups rows so that a tokenizer's memory stays small."""
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += sum(len(str(value)) for value in row.values)
        if len(batch) == ROWS_PER_BATCH or characters >= CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def by_length(lengths: Sequence[int], most_rows: int, most_tokens: int) -> Iterator[list[int]]:
    """Batches of row numbers in which little is padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == most_rows or (len(batch) + 1) * lengths[index] > most_tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
