"""metrics.jsonl, from which every other tracker can be rebuilt."""

import json
import os
from contextlib import suppress

from trainer.loggers.base import Logger
from trainer.run_folder import Record, RunFolder, json_safe, writing_to


class History(Logger):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.path
        self._file = folder.history.open("ab")

    def record(self, record: Record) -> None:
        with writing_to(self._folder):
            self._file.write(json.dumps(json_safe(record)).encode() + b"\n")
            self._file.flush()

    def flush(self) -> None:
        with writing_to(self._folder):
            os.fsync(self._file.fileno())

    def close(self, status: str) -> None:
        with suppress(OSError):  # a full disk, which `record` has reported
            self._file.close()
