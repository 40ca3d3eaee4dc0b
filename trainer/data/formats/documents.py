"""Tells a plain document from rows, in a file whose name does not say which it is."""

import csv
import io
from itertools import islice
from pathlib import Path

from trainer.data.formats.delimited import SEPARATORS
from trainer.data.formats.text import open_text
from trainer.data.rows import ColumnRequest, fold

DEFAULT_COLUMN = "text"
CHARACTERS_SEARCHED = 1 << 20
ROWS_SEARCHED = 20


def starts_as_json(text: str) -> bool:
    return "".join(text[:100].split()).startswith(('{"', '[{"'))


def format_of_document(path: Path, request: ColumnRequest) -> str:
    """Gives json, tsv (with any separator) or text, and notes rows that are read as a document."""
    with open_text(path) as file:
        head = file.read(CHARACTERS_SEARCHED)
    name, setting = request.columns[0]
    is_named = fold(name) != DEFAULT_COLUMN
    tables = [header for separator in SEPARATORS if (header := _header(head, separator))]
    is_table = any(map(_could_name_columns, tables))
    # A document may well have the word "Text" as its title.
    has_column = any(request.is_met_by(each) for each in tables if len(each) > 1 or is_named)

    kind = "text"
    if starts_as_json(head.lstrip()):
        kind = "json"
    elif has_column or (is_named and is_table):
        kind = "tsv"
    if kind != "text" and request.rows_in_documents:
        return kind
    if kind != "text" or is_table:
        request.note(
            f"{path} looks like {'JSON' if kind == 'json' else 'a table'}, but is read whole, as "
            f"one document. To read one column, give it the extension "
            f"{'.jsonl' if kind == 'json' else '.csv'} and set {setting}"
        )
    elif is_named:
        request.note(f"a plain text file has no columns, so {setting}={name} does not apply to it")
    return "text"


def _header(head: str, separator: str) -> list[str] | None:
    """The first row, if those that follow have as many cells."""
    quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), CHARACTERS_SEARCHED))
    try:
        reader = csv.reader(io.StringIO(head), delimiter=separator, quoting=quoting)
        header, *rows = islice(filter(any, reader), ROWS_SEARCHED)
    except (csv.Error, ValueError):
        return None
    # Most will do, so that a faulty row is reported, and does not make the file a document.
    fitting = sum(len(row) == len(header) for row in rows)
    return header if fitting > len(rows) / 2 else None


def _could_name_columns(cells: list[str]) -> bool:
    """Code has separators at the ends of its lines, and prose has a space after each comma."""
    return len(cells) > 1 and all(cell and not cell.startswith(" ") for cell in cells)
