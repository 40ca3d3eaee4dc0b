"""What every reader is asked for and gives back."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from trainer.errors import DataError, did_you_mean
from trainer.utils.formatting import listed

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 32
SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


class MissingColumn(DataError):
    """A file lacks a column that the task reads."""


class TooFewRows(DataError):
    """The training data cannot spare a row for validation."""


class RowSource(NamedTuple):
    """The file, sheet or data set that rows come from, and what their numbers count."""

    name: str
    unit: str = "line"
    has_semicolons: bool = False

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


class Row(NamedTuple):
    origin: RowSource
    number: int
    values: list[Any]  # These belong to the columns that were asked for, in that order.
    cells: dict[str, Any]  # It has every column, under the file's own names.
    continues: bool = False  # The row is a piece of a long document, with more to come.
    spans_lines: bool = False  # Each line break in its text is one in the file.

    @property
    def place(self) -> str:
        return self.origin.at(self.number)


class Column(NamedTuple):
    name: str
    setting: str  # This config key names the column, as task.label does. It is empty if none does.


@dataclass
class ColumnRequest:
    """The columns to read. Readers add a note for whatever they skip or have to decide."""

    columns: Sequence[Column]
    header: Sequence[str] | None = None  # It names the columns of files that have no header.
    other_columns: bool = False  # It asks for every column in `Row.cells`.
    all_cells: bool = False  # It asks for the same, for a file that is not to be answered.
    documents: bool = False  # It reads a plain text file as one document, not as a row per line.
    notes: list[str] = field(default_factory=list)
    warned: set[str] = field(default_factory=set)  # These of the notes are shown as warnings.
    # With `documents`, a file that holds JSON or a table is read as rows whatever its extension.
    # Runs of the first release trained on such a file as raw text, and must go on doing so.
    rows_in_documents: bool = False
    # It takes a pass over a file to find its encoding, which a second reading can do without.
    encodings: dict[str, str] = field(default_factory=dict)

    def note(self, text: str, is_warning: bool = False) -> None:
        if text not in self.notes:
            self.notes.append(text)
        if is_warning:
            self.warned.add(text)

    def note_gap(self, origin: RowSource) -> None:
        """Answers that are pasted beside the file would be out of line below a blank row."""
        if self.other_columns:
            self.note(f"{origin.name}: blank rows get no answer, so the rows below them move up")

    def note_own_names(self, name: str) -> None:
        if self.header:
            self.note(f"{name} names its own columns, so task.columns does not apply to it")

    @property
    def wants_sentences(self) -> bool:
        """Whether a row's cells are lists with an entry for each word."""
        return self.columns[0].setting == "task.tokens"

    def is_met_by(self, names: Sequence[str]) -> bool:
        found = {fold(name) for name in names if len(name) < 1000}
        return all(fold(column.name) in found for column in self.columns)

    def positions(self, names: Sequence[str], place: str, advice: str = "") -> list[int]:
        """Where each column is among `names`. Case and stray spaces count only to break a tie."""
        positions = []
        for wanted, setting in self.columns:
            matches = [index for index, name in enumerate(names) if name == wanted] or [
                index for index, name in enumerate(names) if fold(name) == fold(wanted)
            ]
            if not matches:
                fix = f"Set {setting} to one of them." if setting else "Rename one of them."
                raise MissingColumn(
                    f"{place}: there is no column {wanted!r}. The columns are {listed(names)}."
                    f"{did_you_mean(wanted, (name[:100] for name in names))} "
                    f"{fix}{advice}"
                )
            if len(matches) > 1:
                raise DataError(
                    f"{place}: {len(matches)} columns are called {wanted!r}. Rename one."
                )
            positions.append(matches[0])
        return positions


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing, character width."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\ufeff", "").casefold().split())


def too_long(place: str) -> DataError:
    return DataError(
        f"{place}: the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit. "
        "Split it, or look for a quote mark or bracket that is never closed."
    )


def with_answer(row: Row, answer: dict[str, Any]) -> dict[str, Any]:
    """The row's own cells, which are never overwritten, and then the prediction."""
    cells = dict(row.cells)
    for key, value in answer.items():
        name, number = f"predicted_{key}", 1
        while name in cells:
            name = f"predicted_{key}_{(number := number + 1)}"
        cells[name] = value
    return cells
