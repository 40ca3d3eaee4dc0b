"""Prepared data, made once and shared by every run and process."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from trainer.errors import DataError
from trainer.utils.files import staged_write


def cache_root() -> Path:
    """$TRAINER_CACHE, or a folder in the user's cache. It is safe to delete between runs."""
    if chosen := os.environ.get("TRAINER_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steady-trainer"


def digest(value: Any) -> str:
    """A checksum of plain values and bytes, for use in a key."""
    text = json.dumps(value, sort_keys=True, default=xxhash.xxh3_128_hexdigest)
    return xxhash.xxh3_128_hexdigest(text.encode())


def cached(key: str, prepare: Callable[[Path], None]) -> Path:
    """The folder named `key`, which `prepare` fills unless an earlier call has.

    `key` must be a valid file name and cover everything that the content depends on. The folder
    appears only once it is complete, and other processes wait for the one that is preparing it.
    """
    folder = cache_root() / key
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{key}.lock")):
            if not folder.is_dir():
                with staged_write(folder, folder=True) as staging:
                    prepare(staging)
    except OSError as error:
        raise DataError(
            f"Prepared data cannot be written to {folder.parent}: {error.strerror or error}. "
            "Set TRAINER_CACHE to a writable folder with free space."
        ) from None
    return folder
