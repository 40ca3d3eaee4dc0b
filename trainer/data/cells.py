"""Reads a cell as text or as a number."""

import ast
import json
import math
import re
import unicodedata
import warnings
from typing import Any

from trainer.data.rows import MAX_ROW_CHARACTERS, Row, too_long
from trainer.errors import DataError
from trainer.utils.formatting import quoted

SURROGATE = re.compile("[\ud800-\udfff]")
PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d+""")
# For each decimal mark, this matches thousands that are grouped by the other mark or by spaces.
GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([,' ]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.' ]\d{3})+(,\d*)?"),
}


def text_of(value: Any, row: Row, column: str) -> str:
    """A cell as text, with accents in their composed form. An empty cell gives ""."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise too_long(row.place)
        if value.isascii():
            return value
        if SURROGATE.search(value):
            raise DataError(
                f"{row.place}: {column} holds half of a character (a lone surrogate), as when an "
                "emoji is cut in two. Remove it."
            )
        return unicodedata.normalize("NFC", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, bytes):
        try:
            return text_of(value.decode(), row, column)
        except UnicodeDecodeError:
            raise DataError(f"{row.place}: {column} holds binary data, not text.") from None
    if isinstance(value, list | dict):
        raise DataError(
            f"{row.place}: {column} must be one text or number, but is {quoted(value)}. "
            "Flatten it, or choose another column."
        )
    return str(value)


def list_in(value: Any) -> list[Any] | None:
    """The list that a cell is, or that its text spells as JSON, Python or NumPy write one."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    text = value.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        items = LIST_ITEM.findall(text[1:-1])
    if LIST_ITEM.sub("", text[1:-1]).strip(", \n"):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of an unknown escape.
            return [ast.literal_eval(item) for item in items]
    except (ValueError, SyntaxError):
        return None


def number_of(text: str, decimal_mark: str) -> float | None:
    """The finite number that a text spells with this decimal mark, if it spells one."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    other_mark = "," if decimal_mark == "." else "."
    if GROUPED[decimal_mark].fullmatch(text):
        text = re.sub(f"[{other_mark}' ]", "", text)
    if other_mark in text or not PLAIN_NUMBER.fullmatch(text := text.replace(",", ".")):
        return None
    return number if math.isfinite(number := float(text)) else None
