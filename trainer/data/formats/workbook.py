"""Excel workbooks: the one sheet that has the wanted columns."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from trainer.data.formats import grid
from trainer.data.formats.grid import GridRecord, is_blank
from trainer.data.rows import SPREADSHEET_ERRORS, ColumnRequest, Row, RowSource
from trainer.errors import DataError
from trainer.utils.formatting import listed

# A workbook's text is held in memory, and a small file can unpack to any size.
MAX_UNPACKED_BYTES = 1_000_000_000
CARRIAGE_RETURN = re.compile(r"(?:_x000D_|\r)\n?")
DAMAGE = (zipfile.BadZipFile, zlib.error, ParseError, KeyError, ValueError, OSError)


def read_workbook(path: Path, request: ColumnRequest) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        if not path.stat().st_size:
            return
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise DataError(f"{path} unpacks to more than the limit of 1 GB. Save it as CSV.")
        with path.open("rb") as file:
            # openpyxl warns about styles, which do not matter.
            with warnings.catch_warnings(action="ignore"):
                workbook = load_workbook(file, read_only=True, data_only=True)
            yield from _rows(workbook.worksheets, path, request)
    except DAMAGE as error:
        raise DataError(
            f"{path} is damaged, protected by a password or not an .xlsx workbook ({error}). "
            "Save it again as .xlsx or CSV."
        ) from None


def _rows(sheets: list[Any], path: Path, request: ColumnRequest) -> Iterator[Row]:
    heads = {s: head for s in sheets if s.sheet_state == "visible" and (head := _head(s))}
    if not heads:
        return
    headers = {
        sheet: found for sheet in heads if (found := grid.find_header(heads[sheet], request))
    }
    if not headers and request.header:
        headers = {
            s: (0, grid.given_header(len(grid.likely_header(heads[s])[1]), request)) for s in heads
        }
    if len(headers) > 1:
        raise DataError(
            f"{path}: the sheets {listed([sheet.title for sheet in headers])} could each be the "
            "data. Save the one you mean as a file of its own, or hide the others."
        )
    widest = max(heads, key=lambda sheet: len(grid.likely_header(heads[sheet])[1]))
    sheet, (first, names) = next(iter(headers.items()), (widest, grid.likely_header(heads[widest])))
    if len(sheets) > 1:
        request.note(f"{path}: read only the sheet {sheet.title!r}")

    # Unlike in a CSV file, a cell beside the table shifts nothing: it is a remark.
    width = len(names)
    records = ((number, (cells + [None] * width)[:width]) for number, cells in _records(sheet))
    origin = RowSource(f"{path}, sheet {sheet.title!r}", "row")
    for row in grid.rows_below_header(records, (first, names), origin, request, advice=""):
        for value, column in zip(row.values, request.columns, strict=True):
            if value in SPREADSHEET_ERRORS:
                raise DataError(f"{row.place}: {column.name} is the error {value}. Correct it.")
        yield row


def _head(sheet: Any) -> list[GridRecord]:
    filled = (record for record in _records(sheet) if not is_blank(record[1]))
    return list(islice(filled, grid.LINES_SEARCHED_FOR_HEADER))


def _records(sheet: Any) -> Iterator[GridRecord]:
    sheet.reset_dimensions()  # Some programs write wrong ones, which would cut rows off.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield number, [CARRIAGE_RETURN.sub("\n", c) if isinstance(c, str) else c for c in cells]
