"""CSV and TSV files, with the separator and the meaning of quote marks found from the content."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trainer.data.formats import grid
from trainer.data.formats.grid import GridRecord, is_blank
from trainer.data.formats.text import open_text
from trainer.data.rows import MAX_ROW_CHARACTERS, ColumnRequest, Row, RowSource, too_long
from trainer.errors import DataError

SEPARATORS = ",;\t|"
QUOTED_CELL = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


class Dialect(NamedTuple):
    separator: str
    quoted: bool = True  # If it is not, quote marks are part of the text.
    spaced: bool = False  # A space follows each separator.


class BrokenQuoting(DataError):
    def __init__(self, path: Path, line: int) -> None:
        super().__init__(
            f"{path}, line {line}: a cell opens with a quote mark that is not closed at its end. "
            'Put the whole cell in quotes and double each quote mark inside: "a ""b"" c".'
        )
        self.line = line


def read_delimited(path: Path, request: ColumnRequest, usual_separator: str) -> Iterator[Row]:
    head = list(islice(lines(path), grid.LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip(SEPARATORS + ' "\n') for line in head):
        head = list(islice((line for line in lines(path) if line.strip(SEPARATORS + ' "\n')), 1))
        if not head:
            return
    separators = usual_separator + SEPARATORS.replace(usual_separator, "")
    separator, header = _layout(head, separators, request)
    first, width = header[0], len(header[1])
    # The header starts on line `top`, which is before `first` if a name has a line break in it.
    top = 1 + [number for number, _ in _loose_records(head, separator)].index(first) if first else 0
    if width == 1:
        # No separator is in use, so one that appears in the text must not be taken for it.
        fitting = (s for s in separators if _first_fault(path, Dialect(s), first, 1) == math.inf)
        dialect = Dialect(next(fitting, separator))
    elif separator == "\t":
        dialect = Dialect("\t", quoted=top < first or _tabs_are_quoted(path, first, width))
    else:
        line = head[first - 1] if first else next(line for line in head if line.strip())
        dialect = Dialect(separator, spaced=line.count(separator + " ") >= width - 1)

    origin = RowSource(str(path), has_semicolons=dialect.separator == ";")
    advice = f"Correct the row; a cell that holds {separator!r} or a line break needs quotes."
    if top > 1 and any(line.strip() for line in head[: top - 1]):
        request.note(f"{origin.at(first)} is the header; skipped what is above it")
    yield from grid.rows_below_header(
        _records(path, dialect, first), header, origin, request, advice
    )


def looks_like_table(path: Path, request: ColumnRequest) -> bool:
    """Whether the first line names the columns, or the first lines all fit task.columns."""
    head = list(islice(lines(path), grid.LINES_SEARCHED_FOR_HEADER))
    width = len(request.header or ())
    for separator in SEPARATORS:
        if grid.find_header(_loose_records(head[:1], separator), request):
            return True
        dialects = (Dialect(separator), Dialect(separator, quoted=False)) if width else ()
        if any(_first_fault(path, each, 0, width) > len(head) for each in dialects):
            return True
    return False


def lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_long(f"{path}, line {number}")
            yield line


def _layout(head: list[str], separators: str, request: ColumnRequest) -> tuple[str, GridRecord]:
    """The separator and the header."""
    grids = {separator: _loose_records(head, separator) for separator in separators}
    headers = {s: found for s in separators if (found := grid.find_header(grids[s], request))}
    if headers:
        return max(headers.items(), key=lambda item: len(item[1][1]))

    guesses = {s: grid.likely_header(grids[s]) for s in separators}
    if not request.header:
        return max(guesses.items(), key=lambda item: len(item[1][1]))

    def fit(separator: str) -> tuple[int, int]:
        widths = [len(cells) for _, cells in grids[separator]]
        return widths.count(len(request.header or ())), len(guesses[separator][1])

    separator = max(separators, key=fit)
    return separator, (0, grid.given_header(len(guesses[separator][1]), request))


def _loose_records(head: list[str], separator: str) -> list[GridRecord]:
    """A record from each line on, so that a stray quote mark in a title cannot hide the header.

    One with a line break in a cell has the number of its last line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    records = []
    for start, line in enumerate(head):
        reader = csv.reader(head[start:], delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            records.append((start + reader.line_num, cells))
        except csv.Error:
            alone = csv.reader([line], delimiter=separator, skipinitialspace=True)
            records.append((start + 1, next(alone)))
    return records


def _records(path: Path, dialect: Dialect, skip: int) -> Iterator[GridRecord]:
    reader = csv.reader(
        islice(lines(path), skip, None),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    number = skip + 1
    try:
        for cells in reader:
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {number}") from None
        raise BrokenQuoting(path, number) from None


def _first_fault(path: Path, dialect: Dialect, skip: int, width: int) -> float:
    """The first line that does not fit the dialect; infinity if they all do."""
    try:
        for number, cells in _records(path, dialect, skip):
            if (len(cells) < width and not is_blank(cells)) or not is_blank(cells[width:]):
                return number
    except BrokenQuoting as error:
        return error.line
    return math.inf


def _tabs_are_quoted(path: Path, skip: int, width: int) -> bool:
    """Whether a TSV's quote marks are a spreadsheet's quoting. It takes the whole file to tell."""
    literal = Dialect("\t", quoted=False)
    literal_fault = _first_fault(path, literal, skip, width)
    if literal_fault < math.inf:
        return _first_fault(path, Dialect("\t"), skip, width) >= literal_fault

    # Each line is one row either way, so judge by how the marks are used.
    signs_of_a_writer, signs_of_prose = False, False
    for number, cells in _records(path, literal, max(skip - 1, 0)):
        for cell in cells:
            if not cell.startswith('"'):
                signs_of_prose |= '"' in cell
            elif not QUOTED_CELL.fullmatch(cell):
                return False
            elif '""' in cell or number == skip or all(c[:1] == '"' for c in cells):
                signs_of_a_writer = True
            else:
                signs_of_prose |= "," not in cell and ";" not in cell
    return signs_of_a_writer or not signs_of_prose
