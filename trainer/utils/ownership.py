"""Tells whether a path still leads to the folder that this run locked."""

import errno
import time
from dataclasses import dataclass
from pathlib import Path

LOCK = ".lock"
SECONDS_BETWEEN_LOOKS = 0.1  # Another run needs far longer to start.


@dataclass
class Ownership:
    """The lock file is held open, so no other file can get its inode, even after it is deleted."""

    path: Path
    inode: int | None
    written: tuple[str, ...] = ()  # `rm -rf FOLDER/*` spares the lock, but takes all of these.
    _lost: bool = False
    _next_look: float = 0.0

    @classmethod
    def of(cls, path: Path) -> "Ownership":
        return cls(path, _inode(path / LOCK))

    def is_lost(self) -> bool:
        """Whether the folder was moved, deleted, emptied or replaced. It then stays lost."""
        try:
            if _inode(self.path / LOCK) != self.inode or self._was_emptied():
                self._lost = True
        except OSError:  # A fault of the disk is for the next write to report.
            pass
        return self._lost

    def _was_emptied(self) -> bool:
        is_gone = (_inode(self.path / name) is None for name in self.written)
        return bool(self.written) and all(is_gone)

    def was_lost_lately(self) -> bool:
        """As `is_lost`, but cheap enough to ask at every step, even on a network's disk."""
        if (now := time.monotonic()) < self._next_look:
            return self._lost
        self._next_look = now + SECONDS_BETWEEN_LOOKS
        return self.is_lost()


def _inode(file: Path) -> int | None:
    try:
        return file.stat().st_ino
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise
