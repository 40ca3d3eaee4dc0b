"""CoNLL and CoNLL-U: a word with its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from trainer.data.formats.delimited import lines
from trainer.data.rows import MAX_ROW_CHARACTERS, ColumnRequest, Row, RowSource, fold, too_long
from trainer.errors import DataError
from trainer.utils.formatting import counted, quoted

CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
SUFFIX = re.compile(r"\.(conll\w*|iob2?|bio|bioes|ner)(\.\w+)?$", re.IGNORECASE)
LINES_SAMPLED = 300
# CoNLL-U numbers a contraction as 1-2 and an elided word as 1.1. Neither has a tag to learn.
NOT_A_WORD = re.compile(r"\d+[-.]\d+")
WORD_NUMBER = re.compile(r"\d+([-.]\d+)?")
METADATA = re.compile(r"#\s*[\w.:-]+ = |# new(doc|par)\b")
NAMES_OF_WORDS = {"word", "words", "token", "tokens", "form"}
NAMES_OF_TAGS = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"}
NAME_OF_SENTENCE_ID = re.compile(r"sentence|sent(ence)?[ _-]?(id|idx|no|number|#)")
ENTITY_TAG = re.compile(r"O|[BIESLUM]-.+")
WHOLLY_QUOTED = re.compile(r'"((?:[^"]|"")+)"')
QUOTED_BY_A_SPREADSHEET = re.compile(r'"(?=.*(?:""|[,;]).*"$)((?:[^"]|"")+)"')


def is_conll(path: Path, request: ColumnRequest) -> bool:
    """Otherwise it is a table with a sentence in each row, or text with one on each line."""
    if not request.wants_sentences:
        return False
    head = list(islice(lines(path), LINES_SAMPLED))
    filled = [line.strip() for line in head if line.strip()]
    if not filled or re.match(r'\[\s*[{\[]|\{\s*"|\[$|\{$', filled[0]):
        return False
    if SUFFIX.search(path.name):
        return True
    if request.is_met_by(header := filled[0].split("\t")):  # A header may stand above either form.
        # A word may have a space in it, so the tags decide where there are any.
        place = request.positions(header, str(path))[-1]
        cells = (cell for line in filled[1:] for cell in line.split("\t")[place : place + 1])
        return not any(re.search(r'^"?\[.+\]"?$| ', cell.strip()) for cell in cells)
    widths = Counter(len(_fields(line)) for line in filled if not line.startswith("#"))
    is_regular = max(widths.values(), default=0) >= 0.9 * widths.total()
    is_unlabelled = len(request.columns) == 1
    return not is_unlabelled or (is_regular and (len(filled) < len(head) or "\t" in filled[-1]))


def read_conll(path: Path, request: ColumnRequest) -> Iterator[Row]:
    origin, head = RowSource(str(path)), list(islice(_word_lines(path), LINES_SAMPLED))
    sample = [fields for _, fields in head if fields and not fields[0].startswith("#")]
    if not sample:
        return
    ((width, _),) = Counter(map(len, sample)).most_common(1)
    names, header_line = _column_names(head, width, request, str(path))
    places = _places(names, [each for each in sample if len(each) == width], request, str(path))
    has_comments = 0 not in places  # Otherwise a line that starts with # may be a word's.
    is_numbered = has_comments and any(fields[0] == "1" for fields in sample)
    ids = [n for n, name in enumerate(names or ()) if NAME_OF_SENTENCE_ID.fullmatch(fold(name))]
    ids = [n for n in ids if n not in places]
    sentence: list[list[str]] = []
    start = size = 0
    for number, fields in _word_lines(path):
        if not fields and sentence:
            yield _row(origin, start, sentence, places, request)
            sentence, size = [], 0
        if not fields or number == header_line:
            continue
        if fields[0].startswith("#") and (has_comments or (not sentence and len(fields) != width)):
            continue
        if is_numbered and NOT_A_WORD.fullmatch(fields[0]):
            continue
        if len(fields) != width:
            raise DataError(
                f"{origin.at(number)}: {quoted(' '.join(fields))} has "
                f"{counted(len(fields), 'field')}, where the other lines have {width}. Give each "
                "word a line with its tags, and end each sentence with a blank line."
            )
        if sentence and any(fields[n] != sentence[-1][n] for n in ids):
            yield _row(origin, start, sentence, places, request)
            sentence, size = [], 0
        start = start if sentence else number
        sentence.append(fields)
        if (size := size + sum(map(len, fields))) > MAX_ROW_CHARACTERS:
            raise too_long(origin.at(start))
    if sentence:
        yield _row(origin, start, sentence, places, request)


def _word_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. Between sentences and documents there are none."""
    for number, line in enumerate(lines(path), start=1):
        if not METADATA.match(line):
            fields = _fields(line)
            yield number, [] if fields and fields[0].upper() == "-DOCSTART-" else fields


def _fields(line: str) -> list[str]:
    """Between tabs, a word may have spaces in it."""
    if not line.strip():
        return []
    line = line.strip(" \t\n")
    fields = re.split(" *\t[ \t]*" if "\t" in line else " +", line)
    # R quotes every field. A spreadsheet quotes few, and other quotes are part of their word.
    quotes_all = len(fields) > 1 and WHOLLY_QUOTED.fullmatch(fields[-1])
    unquoted = map((WHOLLY_QUOTED if quotes_all else QUOTED_BY_A_SPREADSHEET).fullmatch, fields)
    return [m[1].replace('""', '"') if m else f for f, m in zip(fields, unquoted, strict=True)]


def _column_names(
    head: list[tuple[int, list[str]]], width: int, request: ColumnRequest, name: str
) -> tuple[Sequence[str] | None, int | None]:
    """The names, if they are known, and the number of the line that has them, if one has."""
    number, first = next(each for each in head if each[1])
    folded = set(map(fold, first))
    has_usual_names = folded & NAMES_OF_WORDS and folded & NAMES_OF_TAGS
    if len(first) == width > 1 and (has_usual_names or request.is_met_by(first)):
        return request.header or first, number
    if request.header and len(request.header) != width:
        raise DataError(
            f"{name} has {counted(width, 'column')}, but task.columns names "
            f"{len(request.header)}. Name each of them, in order."
        )
    is_conll_u = width == len(CONLL_U) and any(fields[:1] == ["1"] for _, fields in head)
    return request.header or (CONLL_U if is_conll_u else None), None


def _places(
    names: Sequence[str] | None, sample: list[list[str]], request: ColumnRequest, file: str
) -> list[int]:
    """Where the words are, and the tags if they are asked for."""
    if names and request.is_met_by(names):
        return request.positions(names, file)
    width = len(sample[0])
    words, tags = (1, CONLL_U.index("upos")) if names is CONLL_U else _usual_places(sample)
    folded = [fold(name) for name in names or ()]
    words = next((n for n, name in enumerate(folded) if name in NAMES_OF_WORDS), words)
    tags = next((n for n, name in enumerate(folded) if name in NAMES_OF_TAGS), tags)
    places = []
    for (name, setting), usual in zip(request.columns, (words, tags), strict=False):
        if fold(name) not in folded and setting != f"task.{name}":
            raise DataError(
                f"{file}: {setting} is {name!r}, but no column has that name. Name the file's "
                "columns in order, as in task.columns=[tokens,pos,chunk,tags]."
            )
        places.append(folded.index(fold(name)) if fold(name) in folded else usual)
    if len(places) == 2 and width == 1:
        raise DataError(f"{file} has words but no tags. Put a tab and its tag after each word.")
    if width > 2 or places[0]:
        chosen = " and ".join(str(place + 1) for place in places)
        request.note(
            f"{file}: of its {width} columns, {chosen} are read; task.columns picks others"
        )
    return places


def _usual_places(sample: list[list[str]]) -> tuple[int, int]:
    """The last column of entity tags or else the last of all, and the first other with words."""
    columns = list(zip(*sample, strict=True))
    shares = [sum(bool(ENTITY_TAG.fullmatch(x)) for x in each) / len(each) for each in columns]
    tags = max((n for n, share in enumerate(shares) if share > 0.5), default=len(columns) - 1)
    is_numbered = len(columns) > 2 and all(WORD_NUMBER.fullmatch(each) for each in columns[0])
    return next((n for n in range(is_numbered, len(columns)) if n != tags), 0), tags


def _row(
    origin: RowSource, line: int, words: list[list[str]], places: list[int], request: ColumnRequest
) -> Row:
    values = [[fields[place] for fields in words] for place in places]
    cells = dict(zip((column.name for column in request.columns), values, strict=True))
    return Row(origin, line, values, cells, spans_lines=True)
