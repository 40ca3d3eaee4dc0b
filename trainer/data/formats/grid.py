"""Makes rows from a grid of cells, which is what both a CSV file and a worksheet are."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainer.data.rows import ColumnRequest, Row, RowSource, fold
from trainer.errors import DataError
from trainer.utils.formatting import counted, listed

# This pairs the number of a line or row in its file with its cells.
GridRecord = tuple[int, list[Any]]

LINES_SEARCHED_FOR_HEADER = 50
NO_HEADER_ADVICE = " If the file has no header, name its columns: task.columns=[a,b]."


def is_blank(cells: Sequence[Any]) -> bool:
    return not any(cell is not None and str(cell).strip() for cell in cells)


def names_in(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def find_header(head: Iterable[GridRecord], request: ColumnRequest) -> GridRecord | None:
    """The first record that names every column, whatever title or notes stand above it."""
    widest_above, alone = 0, None
    for number, cells in head:
        names = names_in(cells)
        width = sum(map(bool, names))
        # One name may also be a value further down a table, or a title that happens to match.
        if request.is_met_by(names) and (len(request.columns) > 1 or width > widest_above):
            if width > 1:
                return number, names
            alone = number, names
        widest_above = max(widest_above, width)
    return alone


def likely_header(head: Sequence[GridRecord]) -> GridRecord:
    """The record to list the columns from when the wanted ones are nowhere to be found."""
    filled = [sum(map(bool, names_in(cells))) for _, cells in head]
    usual = max(set(filled) - {0}, key=lambda width: (filled.count(width), width))
    number, cells = next(record for record, n in zip(head, filled, strict=True) if n >= usual)
    return number, names_in(cells)


def given_header(width: int, request: ColumnRequest) -> list[str]:
    """The names from task.columns. A file to predict from may hold the inputs alone."""
    assert request.header
    if width == len(request.columns) < len(request.header) and request.other_columns:
        wanted = {fold(column.name) for column in request.columns}
        return [name for name in request.header if fold(name) in wanted]
    return list(request.header)


def rows_below_header(
    records: Iterable[GridRecord],
    header: GridRecord,
    origin: RowSource,
    request: ColumnRequest,
    advice: str,
) -> Iterator[Row]:
    """The records below the header, whose number is 0 if it is not part of the file."""
    header_number, names = header
    place = origin.at(header_number) if header_number else "task.columns"
    positions = request.positions(names, place, NO_HEADER_ADVICE if header_number else "")
    keys = _distinct(names)
    named = max(index for index, name in enumerate(names) if name) + 1
    widths: set[int] = set()
    _note_source_of_names(header, origin, request)
    for number, cells in _filled_rows(records, header, origin, request):
        # Some programs end each row with a separator. An extra cell in only some rows is a slip.
        if not widths:
            widths = {*range(named, len(names) + 1)}
            if len(cells) > named and is_blank(cells[len(names) :]):
                widths.add(len(cells))
        if len(cells) not in widths or not is_blank(cells[len(names) :]):
            raise DataError(
                f"{origin.at(number)}: the row has {counted(len(cells), 'cell')}, but "
                f"there are {named} columns ({listed(names[:named], 8)}). {advice}"
            )
        values = [cells[position] for position in positions]
        if named > 1 and _repeats_header(cells, names):
            request.note(f"{origin.name}: skipped repeats of the header")
            continue
        by_name = {}
        if request.other_columns or request.all_cells:
            kept = zip(keys, names, cells, strict=False)
            by_name = {key: cell for key, name, cell in kept if name or cell not in ("", None)}
        yield Row(origin, number, values, by_name)


def _note_source_of_names(header: GridRecord, origin: RowSource, request: ColumnRequest) -> None:
    number, names = header
    if number and [*map(fold, names)] != [*map(fold, request.header or ())]:
        request.note_own_names(origin.name)
    # The user may have forgotten that the run has these names.
    elif not number and request.other_columns:
        request.note(f"{origin.name}: taken to have no header, and the columns {listed(names)}")


def _filled_rows(
    records: Iterable[GridRecord], header: GridRecord, origin: RowSource, request: ColumnRequest
) -> Iterator[GridRecord]:
    header_number, names = header
    follows_blank = False
    for number, cells in records:
        # In a file of one column, "" is how a row with an empty cell differs from a blank line.
        blank = is_blank(cells) and not (len(names) == 1 and cells == [""])
        if number < header_number and not blank:
            request.note(f"{origin.at(header_number)} is the header; skipped what is above it")
        elif number > header_number:
            if not blank:
                if follows_blank:
                    request.note_gap(origin)
                yield number, cells
            follows_blank = blank


def _repeats_header(cells: list[Any], names: list[str]) -> bool:
    """Whether the row is the header again, as it is where files were joined end to end."""
    return all(
        isinstance(cell, str) and len(cell) < len(name) + 5 and fold(cell) == fold(name)
        for cell, name in zip(cells, names, strict=False)
        if name
    )


def _distinct(names: list[str]) -> list[str]:
    keys: dict[str, None] = {}
    for number, name in enumerate(names, start=1):
        keys[name if name and name not in keys else f"{name or 'column'}_{number}"] = None
    return list(keys)
