"""metrics.jsonl and texts.jsonl, from which every tracker can be rebuilt, and steps.jsonl."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainer.errors import TrainingFailed
from trainer.loggers.base import Record, Sink, StepFigures
from trainer.utils.files import writing_to
from trainer.utils.formatting import json_safe

HISTORY = "metrics.jsonl"
TEXTS = "texts.jsonl"
STEPS = "steps.jsonl"
SECONDS_BETWEEN_WRITES = 0.1  # Quicker steps are written several at a time.


class History(Sink):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = (folder / HISTORY).open("ab")
        self._steps_file = (folder / STEPS).open("ab")
        self._unwritten: list[StepFigures] = []
        self._next_write = 0.0
        self._evaluated_step: int | None = None
        self._texts_file: BinaryIO | None = None  # Most runs have no texts, and so no such file.

    def step(self, figures: StepFigures) -> None:
        self._unwritten.append(figures)
        if (now := time.monotonic()) >= self._next_write:
            self._next_write = now + SECONDS_BETWEEN_WRITES
            self._write_steps()

    def record(self, record: Record) -> None:
        if _is_of_evaluation(record):
            self._evaluated_step = record["step"]
        with writing_to(self._folder):
            self._file.write(json.dumps(json_safe(record)).encode() + b"\n")
            self._file.flush()

    def log_text(self, step: int, name: str, text: str) -> None:
        line = {"step": step, "name": name, "text": text}
        if step != self._evaluated_step:
            line["evaluation"] = False  # A resume that repeats the step's evaluation keeps it.
        with writing_to(self._folder):
            self._texts_file = self._texts_file or (self._folder / TEXTS).open("ab")
            self._texts_file.write(json.dumps(line).encode() + b"\n")
            self._texts_file.flush()

    def flush(self) -> None:
        self._write_steps()
        with writing_to(self._folder):
            for file in filter(None, (self._file, self._steps_file, self._texts_file)):
                os.fsync(file.fileno())

    def close(self, status: str) -> None:
        # If the disk is full, `record` has reported it.
        texts_file = self._texts_file or nullcontext()
        with suppress(OSError, TrainingFailed), self._file, self._steps_file, texts_file:
            self._write_steps()

    def _write_steps(self) -> None:
        lines, self._unwritten = "".join(map(_as_line, self._unwritten)), []
        with writing_to(self._folder):
            self._steps_file.write(lines.encode())
            self._steps_file.flush()


def _as_line(figures: StepFigures) -> str:
    """It is put together by hand, because `json.dumps` would slow a small model's steps."""
    step, loss, norm = figures[:3]
    if loss is None or norm is None:
        return f'{{"step": {step}}}\n'
    loss_text = loss if math.isfinite(loss) else "null"
    norm_text = norm if math.isfinite(norm) else "null"
    return f'{{"step": {step}, "loss": {loss_text}, "grad_norm": {norm_text}}}\n'


def read_history(path: Path) -> Iterator[Record]:
    """The records, without any line that a crash tore."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from filter(None, map(parse_record, file))


def rewind_history(path: Path, step: int, evaluated: bool) -> bool:
    """Cuts off what was logged after the checkpoint at `step`, and says if there was any."""
    with suppress(FileNotFoundError), writing_to(path.parent), path.open("rb+") as file:
        size = end = file.seek(0, os.SEEK_END)
        for line in _lines_backwards(file, size):
            record = parse_record(line) if line.endswith(b"\n") else None
            if record and (record["step"], _is_of_evaluation(record)) <= (step, evaluated):
                break
            end -= len(line)
        if end < size:
            file.truncate(end)
        return end < size
    return False


def _is_of_evaluation(line: Record) -> bool:
    if isinstance(line.get("text"), str):
        return bool(line.get("evaluation", True))
    return "val/loss" in line


def parse_record(line: bytes) -> Record | None:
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
