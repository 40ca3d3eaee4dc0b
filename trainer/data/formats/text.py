"""Reads a text file the same way whichever program saved it."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainer.data.formats.compressed import open_bytes, reporting_damage
from trainer.errors import DataError
from trainer.utils.heartbeat import beat

CHUNK_BYTES = 1 << 20
SAVE_AS_UTF8 = "Save it as UTF-8 text."

# UTF-32 comes first because its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
BINARY_SIGNATURES = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"\xd0\xcf\x11\xe0")
CONTROL_CHARACTER = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")

# This matches UTF-8's accented letters, typographic signs and emoji, or two characters in a row.
# Other valid sequences do occur by chance in Windows-1252, such as an É before a closing quote.
SURELY_UTF8 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}"
    rb"|(?:[\xc6-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
# Western languages have an accent here and there; other scripts are runs of bytes above 127.
NON_ASCII_RUN = re.compile(rb"[\x80-\xff]+")


def open_text(path: Path, encodings: dict[str, str] | None = None) -> TextIO:
    """Opens a text file, packed or not, in its own encoding. Every line ending reads as \\n.

    The whole file is checked first, in constant memory, so that reading it cannot fail halfway.
    `encodings` remembers what that found, for a caller who makes sure that the file is unchanged.
    """
    try:
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "a pipe or a device"
            raise DataError(f"{path} is {kind}. Give the path of a file.")
        known = {} if encodings is None else encodings
        if str(path) not in known:
            with reporting_damage(path):
                known[str(path)] = _encoding(path)
        return io.TextIOWrapper(open_bytes(path), known[str(path)])
    except FileNotFoundError:
        raise DataError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_text(path: Path) -> str:
    """The whole of a text file, by the rules of `open_text`."""
    with open_text(path) as file:
        return file.read()


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            beat()
            yield chunk


def _encoding(path: Path) -> str:
    head = next(_chunks(path), b"")
    if head.startswith(BINARY_SIGNATURES):
        raise _binary(path)

    marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(head) or "utf-8"
    line = _first_undecodable_line(path, encoding)
    if line is None:
        return encoding
    if marked:
        name = marked.removesuffix("-sig").upper()
        raise DataError(
            f"{path}, line {line}: the file starts as {name}, but this line is not valid {name}, "
            f"so it is damaged or mixes encodings. {SAVE_AS_UTF8}"
        )
    if encoding != "utf-8":
        raise _binary(path)
    _check_windows_1252(path, line)
    return "cp1252"


def _unmarked_utf16(head: bytes) -> str | None:
    """In UTF-16, spaces, digits and line ends all have their zero byte on the same side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if even + odd < len(head) / 200 or min(even, odd) * 2 >= max(even, odd):
        return None
    if max(even, odd) * 2 < head.count(b" ") + head.count(b"\n"):
        return None  # It is ordinary text with a stray zero byte.
    return "utf-16-le" if odd > even else "utf-16-be"


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in _chunks(path):
            text = decoder.decode(chunk)
            if "\0" in text:
                raise _binary(path, line + text.count("\n", 0, text.index("\0")))
            head = text[:4096]
            if line == 1 and len(CONTROL_CHARACTER.findall(head)) > 2 + len(head) / 20:
                raise _binary(path)
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _check_windows_1252(path: Path, first_non_utf8_line: int) -> None:
    """Nearly any bytes decode as Windows-1252, so look for signs that they mean something else."""
    undefined_line = _first_undecodable_line(path, "cp1252")
    line, tail, non_ascii, in_long_runs = 1, b"", 0, 0
    for chunk in _chunks(path):
        if b"\0" in chunk:
            raise _binary(path)
        runs = [len(run) for run in NON_ASCII_RUN.findall(chunk)]
        non_ascii += sum(runs)
        in_long_runs += sum(length for length in runs if length >= 4)
        # Only the run as a whole tells UTF-8 from a lucky pair of bytes inside another encoding.
        for run in NON_ASCII_RUN.finditer(tail + chunk):
            if SURELY_UTF8.search(run[0]) and "\ufffd" not in run[0].decode(errors="replace"):
                line += chunk.count(b"\n", 0, max(0, run.start() - len(tail)))
                raise DataError(
                    f"{path} mixes encodings: line {line} has UTF-8 text and line "
                    f"{first_non_utf8_line} has bytes that are not UTF-8. Correct that line, or "
                    "save each part as UTF-8 before joining them."
                )
        line, tail = line + chunk.count(b"\n"), chunk[-8:]
    if undefined_line or in_long_runs > non_ascii / 2:
        raise DataError(
            f"{path}, line {undefined_line or first_non_utf8_line}: the text is not in UTF-8, "
            f"UTF-16 or Windows-1252. {SAVE_AS_UTF8}"
        )


def _binary(path: Path, line: int | None = None) -> DataError:
    where = f" (line {line} has a zero byte)" if line else ""
    return DataError(f"{path} is a binary file, not text{where}. {SAVE_AS_UTF8}")
