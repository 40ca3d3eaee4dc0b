"""JSON Lines and JSON, read as a stream of objects whichever of the two a file holds."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from trainer.data.formats.text import open_text
from trainer.data.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    ColumnRequest,
    Row,
    RowSource,
    too_long,
)
from trainer.errors import DataError
from trainer.utils.formatting import quoted

CHUNK_CHARACTERS = 1 << 18
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def read_json(path: Path, request: ColumnRequest) -> Iterator[Row]:
    origin = RowSource(str(path))
    with open_text(path, request.encodings) as file:
        records = _JsonStream(file, origin).values()
        head = list(islice(records, 2))
        if len(head) == 1 and (inner := _rows_inside(head[0][1], request)) is not None:
            origin, head = RowSource(str(path), "row"), list(enumerate(inner, start=1))

        keys: list[str] | None = None
        for number, cells in chain(head, records):
            if not isinstance(cells, dict):
                raise DataError(
                    f"{origin.at(number)}: expected an object such as "
                    f'{{"{request.columns[0].name}": ...}}, but found {quoted(cells)}.'
                )
            if list(cells) != keys:
                advice = " Every row needs it." if keys else ""
                keys = list(cells)
                wanted = [keys[i] for i in request.positions(keys, origin.at(number), advice)]
            yield Row(origin, number, [cells[key] for key in wanted], cells)


def _rows_inside(whole: Any, request: ColumnRequest) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [...]}, or columns as pandas writes them."""
    if not isinstance(whole, dict):
        return None
    tables = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if not request.is_met_by(list(whole)):
        return tables[0] if len(tables) == 1 else None
    if tables or not all(isinstance(column, dict | list) for column in whole.values()):
        return None
    first = next(iter(whole.values()))
    if (
        request.wants_sentences
        and isinstance(first, list)
        and not any(isinstance(x, list) for x in first)
    ):
        return None  # It is one sentence.
    columns = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in whole.items()}
    index = next(iter(columns.values())).keys()
    if any(column.keys() != index for column in columns.values()):
        return None
    return [{name: column[row] for name, column in columns.items()} for row in index]


class _JsonStream:
    """Decodes one value at a time, so that a large array is never in memory as a whole."""

    def __init__(self, file: TextIO, origin: RowSource) -> None:
        self.file, self.origin = file, origin
        self.text, self.position, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self.position += 1
            else:
                yield self.line, self._value()
        if in_array:
            raise DataError(
                f"{self.origin.at(self.line)}: the file ends before its closing ], so it was cut "
                "short. Export or copy it again."
            )

    def _next_character(self) -> str:
        while True:
            gap = BETWEEN_ROWS.match(self.text, self.position)
            assert gap
            self._advance(gap.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def _value(self) -> Any:
        place = self.origin.at(self.line)
        while True:
            try:
                value, end = self.decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The end of the chunk may have cut a token, and only a string is a long token.
                if error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16:
                    if len(self.text) - self.position > MAX_ROW_CHARACTERS:
                        raise too_long(place) from None
                    if self._read_more():
                        continue
                near = self.text[max(error.pos - 20, self.position) : error.pos + 20]
                raise DataError(
                    f"{place}: the row that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, near {near!r}). Correct or remove it."
                ) from None
            except RecursionError:
                raise too_deep(place) from None
            except ValueError:
                raise DataError(
                    f"{place}: a number has too many digits. Put it in quotes."
                ) from None
        if end - self.position > MAX_ROW_CHARACTERS:
            raise too_long(place)
        brackets = sum(self.text.count(sign, self.position, end) for sign in "[{")
        if brackets > MAX_NESTING and is_too_deep(value):
            raise too_deep(place)
        self._advance(end)
        return value

    def _advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def _read_more(self) -> bool:
        # Doubling keeps the work linear when one row spans many chunks.
        more = self.file.read(max(CHUNK_CHARACTERS, len(self.text) - self.position))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)


def is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(item, levels - 1) for item in items)


def too_deep(place: str) -> DataError:
    return DataError(f"{place}: the row nests more than {MAX_NESTING} levels deep. Flatten it.")
