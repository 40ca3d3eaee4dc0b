"""Tells a plain document from rows, in a file whose name does not say which it is."""

import csv
import io
from itertools import islice
from pathlib import Path

from trainer.data.formats.delimited import SEPARATORS
from trainer.data.formats.grid import LINES_SEARCHED_FOR_HEADER
from trainer.data.formats.text import open_text
from trainer.data.rows import ColumnRequest, fold

DEFAULT_COLUMN = "text"
CHARACTERS_SEARCHED = 1 << 20


def starts_as_json(text: str) -> bool:
    return "".join(text[:100].split()).startswith(('{"', '[{"'))


def format_of_document(path: Path, request: ColumnRequest) -> str:
    """Gives json, tsv (with any separator) or text, and notes rows that are read as a document."""
    with open_text(path, request.encodings) as file:
        head = file.read(CHARACTERS_SEARCHED)
    name, setting = request.columns[0]
    is_named = fold(name) != DEFAULT_COLUMN
    grids = [_first_rows(head, separator) for separator in SEPARATORS]
    is_table = any(
        rows and _could_name_columns(rows[0]) and _first_is_header(rows) for rows in grids
    )
    # A title may stand above a header. A document may well have "Text" as its title.
    has_column = any(
        request.is_met_by(row)
        and (len(row) > 1 or (is_named and not top))
        and _first_is_header(rows[top:])
        for rows in grids
        for top, row in enumerate(rows)
    )
    lines = list(islice(filter(str.strip, io.StringIO(head)), LINES_SEARCHED_FOR_HEADER))

    kind = "text"
    if starts_as_json(head.lstrip()) or _most([line.startswith('{"') for line in lines]):
        kind = "json"
    elif has_column or (is_named and is_table):
        kind = "tsv"
    if kind != "text" and request.rows_in_documents:
        return kind
    if kind != "text":
        request.note(
            f"{path} looks like {'JSON' if kind == 'json' else 'a table'}, but is read whole, as "
            f"one document, as release 0.1.0 read it. A new run reads the column that {setting} "
            "names, and init_from=RUN gives it these weights",
            is_warning=True,
        )
    elif is_table:
        request.note(
            f"{path} looks like a table, but is read whole, as one document. To read one column, "
            f"give it the extension .csv and set {setting}"
        )
    elif is_named:
        request.note(f"a plain text file has no columns, so {setting}={name} does not apply to it")
    return "text"


def _first_rows(head: str, separator: str) -> list[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), CHARACTERS_SEARCHED))
    reader = csv.reader(
        io.StringIO(head),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL,
    )
    return list(islice(filter(any, reader), LINES_SEARCHED_FOR_HEADER))


def _first_is_header(rows: list[list[str]]) -> bool:
    """Whether the first row is as wide as those below it."""
    return _most([len(row) == len(rows[0]) for row in rows[1:]])


def _most(verdicts: list[bool]) -> bool:
    """A faulty row is to be reported, so it must not make its file a document."""
    return bool(verdicts) and sum(verdicts) >= len(verdicts) / 2


def _could_name_columns(cells: list[str]) -> bool:
    """Code has separators at the ends of its lines, and prose has a space after each comma."""
    return len(cells) > 1 and all(cell and not cell.startswith(" ") for cell in cells)
