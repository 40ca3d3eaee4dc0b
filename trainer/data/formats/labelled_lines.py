"""Lines of a label, a space and a text: fastText's `__label__good nice`, or `1 nice`."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trainer.data.formats import grid
from trainer.data.formats.delimited import lines, looks_like_table
from trainer.data.rows import ColumnRequest, Row, RowSource, fold
from trainer.errors import DataError
from trainer.utils.formatting import quoted

FASTTEXT = "__label__"
FASTTEXT_LINE = re.compile(rf"{FASTTEXT}(\S+)(?:\s+(?:, )?(.*))?")  # Some have " , " in between.
BARE_LINE = re.compile(r"([\w.+-]+)(?:\s+(.*))?")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def has_labelled_lines(path: Path, request: ColumnRequest) -> bool:
    """Whether to read it so. Bare labels could be a text's first word, so the user must say."""
    wanted = [column.setting for column in request.columns]
    if wanted not in (["task.text", "task.label"], ["task.text"]) or request.documents:
        return False
    head = list(islice(filter(None, map(str.strip, lines(path))), grid.LINES_SEARCHED_FOR_HEADER))
    if head and FASTTEXT_LINE.fullmatch(head[0]):
        is_table = request.header and looks_like_table(path, request) and "\t" in head[0]
        return not (is_table or re.match(r"\S*[,;|]", head[0]))
    labels = _bare_labels(head)
    if not labels or looks_like_table(path, request):
        return False
    text, *label = (column.name for column in request.columns)
    header = [fold(name) for name in request.header or ()]
    are_numbers = all(map(NUMBER.fullmatch, labels))
    repeat = len(set(labels)) <= len(labels) / 2
    if not label:  # To predict, lines may as well be texts alone.
        return are_numbers and repeat and header[1:] == [fold(text)]
    if header == [fold(label[0]), fold(text)]:
        return True
    if are_numbers or repeat:
        raise DataError(
            f"{path} has no header, and its lines look like a label, a space and a text, as in "
            f"{quoted(head[0])}. If they are, add task.columns=[{label[0]},{text}]."
        )
    return False


def read_labelled_lines(path: Path, request: ColumnRequest) -> Iterator[Row]:
    origin, names = RowSource(str(path)), [column.name for column in request.columns]
    request.note(f"{path}: each line is read as a label, a space and a text")
    form, previous = None, 0
    for number, line in enumerate(map(str.strip, lines(path)), start=1):
        if not line:
            continue
        if number > previous + 1:
            request.note_gap(origin)
        previous = number
        form = form or (FASTTEXT_LINE if line.startswith(FASTTEXT) else BARE_LINE)
        if not (match := form.fullmatch(line)):
            raise DataError(
                f"{origin.at(number)}: {quoted(line)} does not start with a label and a space, as "
                "the lines before it do. Correct or remove it."
            )
        label, text = match[1], match[2] or ""
        if form is FASTTEXT_LINE and FASTTEXT in text:
            raise DataError(
                f"{origin.at(number)}: the line has several labels, and a classifier learns one "
                "for each text. Keep one."
            )
        yield Row(origin, number, [text, label][: len(names)], {"label": label, names[0]: text})


def _bare_labels(head: list[str]) -> list[str]:
    """The first word of each line; nothing if those cannot be labels."""

    def most_lines_have(pattern: str) -> bool:
        return sum(bool(re.search(pattern, line)) for line in head) > len(head) / 2

    labels = [match[1] for line in head if (match := BARE_LINE.fullmatch(line)) and match[2]]
    # A table with a faulty row must stay a table. In prose, a space follows each comma.
    if len(labels) <= len(head) / 2 or most_lines_have(r"\t|[,;|](?! )"):
        return []
    # A label of several words, a comma and a space could start a table's row as well.
    if not all(map(NUMBER.fullmatch, labels)) and most_lines_have(r"^\S+( \S+){1,2}[,;|] "):
        return []
    return labels
