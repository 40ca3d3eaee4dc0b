"""The trainer's side of a logger, which runs in the process of `uploader.py`.

Training therefore never waits for a tracker, and a tracker's client cannot draw from the random
generators that a step has just seeded.
"""

import json
import math
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from trainer.loggers.base import Record, Sink
from trainer.loggers.uploader import UploadJob
from trainer.utils.console import log, print_result, show

# A run's end waits this long for a tracker that seems to work...
SECONDS_TO_WAIT = 30
SECONDS_TO_WAIT_WHEN_STOPPED = 10
SECONDS_TO_WAIT_WHEN_DOWN = 1  # ...and this long for one that does not.
START_UPLOADER = (
    "import sys; sys.path.append(sys.argv[1]); from trainer.loggers.uploader import main; main()"
)


class Upload(Sink):
    def __init__(self, job: UploadJob) -> None:
        self.title, self._is_shipped = job.recipe.title, job.recipe.service is not None
        self._down_since: float | None = None
        self._has_exited = False
        self._open_line = b""
        self._closed_at, self._longest_wait = -math.inf, SECONDS_TO_WAIT
        self._process = subprocess.Popen(
            # With -P, a user's file cannot take the place of a module.
            [sys.executable, "-P", "-c", START_UPLOADER, Path(__file__).parents[2]],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not reach it, so that it can send the rest.
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._reports = self._process.stdin, self._process.stdout
        os.set_blocking(self._reports.fileno(), False)
        self._send(pickle.dumps(job))

    def record(self, record: Record) -> None:
        self._pass_on_reports()
        if not self._has_exited and (status := self._process.poll()) is not None:
            self._has_exited = True
            self._warn(f"its process ended with status {status}")

    def close(self, status: str) -> None:
        """Tells the logger, and does not wait for it."""
        if not isinstance(sys.exception(), KeyboardInterrupt):  # After a second Ctrl-C, "killed".
            self._send(f"{status}\n".encode())
        self._closed_at = time.monotonic()
        if status == "stopped":
            self._longest_wait = SECONDS_TO_WAIT_WHEN_STOPPED

    def is_worth_waiting_for(self) -> bool:
        self._pass_on_reports()
        end = self._closed_at + self._longest_wait
        if self._down_since is not None:
            end = min(end, max(self._closed_at, self._down_since) + SECONDS_TO_WAIT_WHEN_DOWN)
        return self._process.poll() is None and time.monotonic() < end

    def report_end(self) -> None:
        status = self._process.poll()
        self._pass_on_reports()
        if status is None:
            log.warning(
                "%s is not up to date. The upload goes on, for a minute if it is stuck. "
                "A resume of the run sends whatever is then missing.",
                self.title,
            )
        elif status:
            log.warning("%s is not up to date. A resume of the run sends the rest.", self.title)

    def release(self) -> None:
        """Leaves the uploader to itself."""
        self._requests.close()
        self._reports.close()

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # An uploader that has died is reported elsewhere.
            while message:
                message = message[self._requests.write(message) :]

    def _pass_on_reports(self) -> None:
        *lines, self._open_line = (self._open_line + (self._reports.read(65536) or b"")).split(
            b"\n"
        )
        for line in lines:
            with suppress(ValueError, OSError):  # A fork has torn the line, or stdout is closed.
                self._pass_on(*json.loads(line))

    def _pass_on(self, kind: str, text: str) -> None:
        if kind == "stdout":
            print_result(text)
        elif kind == "stderr":
            show(text)
        elif kind == "traceback":
            log.debug("%s: %s", self.title, text)
        elif kind == "down":
            self._down_since = time.monotonic()
            self._warn(text)
        elif text or self._down_since is not None:
            self._down_since = None
            log.info("%s: %s", self.title, text or "it has caught up.")

    def _warn(self, cause: str) -> None:
        what = "cannot be reached" if self._is_shipped else "has failed"
        log.warning("%s %s, and training goes on without it: %s", self.title, what, cause)
