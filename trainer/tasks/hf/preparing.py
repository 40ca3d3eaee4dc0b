"""Checks a table's rows and tokenises them into the cache."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from trainer.data.cache import cached, digest
from trainer.data.rows import ColumnRequest, Row
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.hf.pretrained import quiet
from trainer.tasks.hf.tokens import TokenRows, Tokens, characters_in, in_batches, write_tokens
from trainer.utils.console import log, progress

# Part of every cache key: raise it whenever the same file would be prepared differently.
PREPARATION_VERSION = 2
NOTABLE_UNKNOWN_SHARE = 0.005


class Tokenising(Protocol):
    """How a task makes tokens of rows."""

    def request(self) -> ColumnRequest: ...
    def example(self, row: Row) -> Any: ...
    def survey(self, split: str, rows: Iterator[Row], folder: Path) -> dict[str, Any]: ...
    def tokenise_all(self, batches: Iterable[list[Any]]) -> Iterator[Tokens]: ...
    def unknown_id(self) -> int | None: ...


def prepared(task: Tokenising, split: str, table: Table, settings: Any) -> TokenRows:
    """The table's rows as tokens. `settings` is all that they depend on besides the table."""
    key = digest([PREPARATION_VERSION, table.identity, settings])
    rows = TokenRows.open(cached(f"rows-{key}", lambda to: _prepare(task, split, table, to)))
    for note in rows.facts["notes"]:
        # The same content may have been prepared under another name.
        for then, now in zip(rows.facts["files"], table.files, strict=True):
            note = note.replace(then, str(now), 1) if note.startswith(then) else note
        log.info("%s: %s", table.key, note)
    return rows


def _prepare(task: Tokenising, split: str, table: Table, folder: Path) -> None:
    request = task.request()
    # Reading is far quicker than tokenising, so a bad last row is reported without a wait.
    facts, total = _check(task, split, table, request, folder)

    def batches() -> Iterator[list[Any]]:
        sized = ((task.example(row), characters_in(row)) for row in table.rows(request))
        with progress(f"Tokenising {table.key}", total) as advance:
            for batch in in_batches(sized):
                yield batch
                advance(len(batch))

    with quiet():
        facts |= write_tokens(folder, task.tokenise_all(batches()), task.unknown_id())
    if not facts["rows"]:
        raise DataError(f"{table.key} holds no text. Check the file and the column's name.")
    if (share := facts["unknown"] / facts["tokens"]) > NOTABLE_UNKNOWN_SHARE:
        request.note(f"{share:.1%} of the tokens stand for text that the tokenizer lacks")
    files = [str(path) for path in table.files]
    facts |= {"notes": request.notes, "files": files, "source": table.identity}
    (folder / "facts.json").write_text(json.dumps(facts))


def _check(
    task: Tokenising, split: str, table: Table, request: ColumnRequest, folder: Path
) -> tuple[dict[str, Any], int]:
    """What the task's survey of the rows finds, and how many there are."""
    total = blank = 0
    empty_so_far = set(range(len(request.columns)))

    def checked() -> Iterator[Row]:
        nonlocal total, blank
        with progress(f"Checking {table.key}", None) as advance:
            for row in table.rows(request):
                task.example(row)
                total += 1
                empty = [index for index, value in enumerate(row.values) if _is_blank(value)]
                blank += bool(empty)
                empty_so_far.intersection_update(empty)
                if total % 1000 == 0:
                    advance(1000)
                yield row

    rows = checked()
    facts = task.survey(split, rows, folder)
    for _ in rows:  # those that the survey did not need
        pass
    if empty_so_far:
        name, setting = request.columns[min(empty_so_far)]
        raise DataError(
            f"{table.key} holds no text in the column {name!r}. Check the file and {setting}."
        )
    if blank:
        request.note(f"{blank:,} of {total:,} rows have an empty text")
    return facts, total


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
