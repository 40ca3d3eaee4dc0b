"""A lock between processes, which also works on a cluster's file system that has no flock."""

import errno
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease

SECONDS_OF_A_LEASE = 60.0


@contextmanager
def locked(file: Path) -> Iterator[None]:
    lock = take_lock(file)
    try:
        yield
    finally:
        lock.release()


def take_lock(file: Path, wait: bool = True) -> BaseFileLock:
    """Returns the lock, which the caller releases. Without `wait`, it may raise `Timeout`."""
    lock: BaseFileLock
    if _has_flock(file.parent):
        (lock := FileLock(file)).acquire(blocking=wait)
        return lock
    with suppress(FileNotFoundError):  # An empty one has come along in a copy, and never expires.
        if not (found := file.stat()).st_size and time.time() - found.st_mtime > SECONDS_OF_A_LEASE:
            file.unlink()
    # A plain marker would outlive a killed job, and lock out its restart on another node. The
    # holder of a lease renews it, and only by watching can one tell that it has stopped.
    lock = SoftFileLease(file, lease_duration=SECONDS_OF_A_LEASE)
    lock.acquire(timeout=-1 if wait else SECONDS_OF_A_LEASE + 3, poll_interval=0.2)
    return lock


def _has_flock(folder: Path) -> bool:
    if sys.platform == "win32":
        return True  # filelock has a native lock there too.
    import fcntl

    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as probe:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other fault is for the lock itself to report.
        return error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP)
    return True
