"""Turns signals and the time limit into a request that the loop answers between steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer.utils.signals import STOP_SIGNALS

# `timeout` signals a process and then its group, which is no second Ctrl-C.
ECHO_SECONDS = 0.04
SECONDS_TO_EXIT = 1.5
SLOW_DISK = 100e6  # bytes per second, assumed until a save has been timed


class Interruptions:
    def __init__(self, deadline: float | None) -> None:
        """`deadline` is the `time.time()` by which the process must have exited."""
        self.signal = 0
        self._signalled_at = 0.0
        self._deadline = deadline
        self._longest_gap = 0.0
        self._last_check: float | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread can handle signals. In another, they stay with the caller.
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
        earlier = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def out_of_time(self, seconds_to_save: float) -> bool:
        """Whether going on until the next check could leave too little time to save."""
        if self._deadline is None:
            return False
        now = time.time()
        # Slow steps are forgotten bit by bit, since the first may include compiling.
        self._longest_gap = max(0.99 * self._longest_gap, now - (self._last_check or now))
        self._last_check = now
        # A save that is under way has to finish before the last can start.
        needed = 1.5 * self._longest_gap + 2 * seconds_to_save + SECONDS_TO_EXIT
        return now + needed >= self._deadline

    def _note(self, number: int, _: Any) -> None:
        if number == self.signal == signal.SIGINT:
            if time.monotonic() - self._signalled_at > ECHO_SECONDS:
                raise KeyboardInterrupt
        elif not self.signal or number == signal.SIGINT:
            self.signal, self._signalled_at = number, time.monotonic()
