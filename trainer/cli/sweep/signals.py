"""Carries a signal from the sweep to its jobs, wherever a launcher has put them."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.utils.signals import STOP_SIGNALS

SECONDS_BETWEEN_LOOKS = 0.2


class Stopped(BaseException):
    """Not an Exception, so that neither Hydra nor the user's code takes it for a failure."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


def raise_stopped(number: int, _: Any = None) -> None:
    raise Stopped(number)


def handle(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Sets the handler of every signal that stops a run, and returns the earlier ones."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in STOP_SIGNALS}


@contextmanager
def handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    earlier = handle(handler)
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextmanager
def never_missed() -> Iterator[None]:
    """Raises `Stopped` after a job that took a signal in its last step, and so finished anyway."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
        with suppress(BlockingIOError):
            for number in reader.recv(65536):
                if number in STOP_SIGNALS:
                    raise Stopped(number)


@contextmanager
def stopped_by(marker: Path) -> Iterator[None]:
    """Signals this process once `marker` exists. A file reaches other machines too."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_LOOKS):
            if marker.exists():
                # Not SIGINT: after a Ctrl-C that reached this process too, that would quit at once.
                signal.raise_signal(signal.SIGTERM)
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
