"""Plain text, as one row for each line or as one document."""

import re
from collections.abc import Iterator
from pathlib import Path

from trainer.data.formats.delimited import lines
from trainer.data.formats.text import open_text
from trainer.data.rows import ColumnRequest, Row, RowSource

PIECE_CHARACTERS = 1 << 15
# Tokenizers start a new token at a space between words, so a cut there changes nothing.
LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)
LAST_LINE_END = re.compile(r".*\n(?=\S)", re.DOTALL)


def read_plain(path: Path, request: ColumnRequest) -> Iterator[Row]:
    origin, name = RowSource(str(path)), request.columns[0].name
    if not request.documents:
        previous = 0
        for number, line in enumerate(lines(path), start=1):
            if text := line.strip():
                if number > previous + 1:
                    request.note_gap(origin)
                previous = number
                yield Row(origin, number, [text], {name: text})
        return

    with open_text(path, request.encodings) as file:
        number, text, is_open = 1, file.read(PIECE_CHARACTERS), False
        while more := file.read(PIECE_CHARACTERS):
            piece, rest = cut(text)
            yield Row(origin, number, [piece], {}, continues=True, spans_lines=True)
            number, text = number + piece.count("\n"), rest + more
            # Release 0.1.0 let one long line that ends in white space run into the next file.
            is_open = request.rows_in_documents
        if text.strip() or number > 1 or is_open:
            yield Row(origin, number, [text], {}, spans_lines=True)


def pieces(text: str) -> Iterator[str]:
    """A text in parts that a tokenizer can take one by one."""
    rest = text[:PIECE_CHARACTERS]
    for start in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
        piece, rest = cut(rest)
        yield piece
        rest += text[start : start + PIECE_CHARACTERS]
    yield rest


def cut(text: str) -> tuple[str, str]:
    """Splits off as much of a text as can be tokenised without knowing what follows."""
    match = LAST_WORD_GAP.match(text) or LAST_LINE_END.match(text)
    end = match.end() if match else len(text)
    return text[:end], text[end:]
