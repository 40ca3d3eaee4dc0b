"""Opens a file that may be compressed with gzip or Zstandard, which its first bytes tell."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zstandard

from trainer.errors import DataError

SUFFIXES = (".gz", ".zst", ".zstd")
GZIP_START = b"\x1f\x8b"
# A frame of data, or one to skip, which pzstd writes first.
ZSTANDARD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
LARGEST_WINDOW = 1 << 31  # `zstd --long=31` uses it, as for the Reddit dumps.
# The decoder returns all that its input unpacks to, which can be 32,000 times as much.
PACKED_BYTES_AT_ONCE = 1 << 12


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(GZIP_START):
        return gzip.open(path)
    if ZSTANDARD_START.match(start):
        return io.BufferedReader(_ZstandardFrames(path), 1 << 16)
    return path.open("rb")


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except zstandard.ZstdError as error:
        if "dictionary" in str(error).lower():
            raise DataError(f"{path} needs a dictionary. Unpack it with `zstd -d -D`.") from None
        raise DataError(f"{path} is a damaged Zstandard file ({error}). Copy it again.") from None


class _ZstandardFrames(io.RawIOBase):
    """zstandard's own stream reader takes a file that is cut short for a whole one."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._chunks = self._unpack()
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()

    def _unpack(self) -> Iterator[bytes]:
        decoder = zstandard.ZstdDecompressor(max_window_size=LARGEST_WINDOW)
        frame, packed = None, b""
        while packed := packed or self._file.read(PACKED_BYTES_AT_ONCE):
            frame = frame or decoder.decompressobj()
            yield frame.decompress(packed)
            frame, packed = (None, frame.unused_data) if frame.eof else (frame, b"")
        if frame:
            raise zstandard.ZstdError("it ends within a frame")
