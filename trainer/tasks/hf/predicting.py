"""Answers every row of a file, in order."""

from collections.abc import Callable, Iterator
from typing import Any

from trainer.data.rows import ColumnRequest, Row
from trainer.data.table import Table
from trainer.tasks.hf.tokens import characters_in, in_batches
from trainer.utils.console import log, progress
from trainer.utils.formatting import counted

Fields = dict[str, Any]


def answered(
    path: str, request: ColumnRequest, predict: Callable[[list[Row]], list[Fields]]
) -> Iterator[Fields]:
    table = Table(path, "--input", "test")
    total = sum(1 for _ in table.rows(request))
    for note in request.notes:
        log.info("%s: %s", table.key, note)
    with progress("Predicting", total) as advance:
        for rows in in_batches((row, characters_in(row)) for row in table.rows(request)):
            yield from map(_with_answer, rows, predict(rows))
            advance(len(rows))


def report_truncation(rows: int, length: int) -> None:
    if rows:
        log.warning("%s truncated to %d tokens.", counted(rows, "input"), length)


def _with_answer(row: Row, answer: Fields) -> Fields:
    """The row's own cells, which are never overwritten, and then the prediction."""
    cells = dict(row.cells)
    for field, value in answer.items():
        name, number = f"predicted_{field}", 1
        while name in cells:
            name = f"predicted_{field}_{(number := number + 1)}"
        cells[name] = value
    return cells
