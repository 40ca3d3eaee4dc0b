"""metrics.jsonl and texts.jsonl, from which every other tracker can be rebuilt."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.loggers.base import Logger, Record
from trainer.utils.files import writing_to
from trainer.utils.formatting import json_safe

HISTORY = "metrics.jsonl"
TEXTS = "texts.jsonl"


class History(Logger):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = (folder / HISTORY).open("ab")

    def record(self, record: Record) -> None:
        with writing_to(self._folder):
            self._file.write(json.dumps(json_safe(record)).encode() + b"\n")
            self._file.flush()

    def log_text(self, step: int, name: str, text: str) -> None:
        with writing_to(self._folder), (self._folder / TEXTS).open("ab") as file:
            file.write(json.dumps({"step": step, "name": name, "text": text}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def flush(self) -> None:
        with writing_to(self._folder):
            os.fsync(self._file.fileno())

    def close(self, status: str) -> None:
        with suppress(OSError):  # If the disk is full, `record` has reported it.
            self._file.close()


def read_history(path: Path) -> Iterator[Record]:
    """The records, without any line that a crash tore."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(_parse_record, file))


def rewind_history(path: Path, step: int, evaluated: bool) -> bool:
    """Cuts off what was logged after the checkpoint at `step`, and says if there was any."""
    with suppress(FileNotFoundError), writing_to(path.parent), path.open("rb+") as file:
        size = end = file.seek(0, os.SEEK_END)
        for line in _lines_backwards(file, size):
            record = _parse_record(line) if line.endswith(b"\n") else None
            is_evaluation = record is not None and "val/loss" in record
            if record and (record["step"], is_evaluation) <= (step, evaluated):
                break
            end -= len(line)
        if end < size:
            file.truncate(end)
        return end < size
    return False


def rewind_texts(path: Path, step: int, evaluated: bool) -> bool:
    """As `rewind_history`. A step's texts are written again if its evaluation is still to come."""
    return rewind_history(path, step if evaluated else step - 1, evaluated=True)


def _parse_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _lines_backwards(file: Any, end: int) -> Iterator[bytes]:
    """Reads from the end, so that the time does not grow with the length of the history."""
    head = b""
    while end:
        start = max(0, end - 65536)
        file.seek(start)
        head, *lines = (file.read(end - start) + head).splitlines(keepends=True)
        yield from reversed(lines)
        end = start
    if head:
        yield head
