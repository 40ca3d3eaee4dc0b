"""MLflow, through a process of its own that follows metrics.jsonl.

Training therefore never waits for the tracker, and MLflow's client cannot draw from the random
generators that a step has just seeded.
"""

import importlib.util
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from trainer.config.roles import Role
from trainer.config.schema import flatten, has_role
from trainer.data.cache import cache_root
from trainer.errors import ConfigError
from trainer.loggers.base import Logger, Record, Start
from trainer.utils.console import log

SECONDS_TO_WAIT = 30  # at the end, for a tracker that has given no sign of trouble
SECONDS_TO_WAIT_WHEN_STOPPED = 10


class MLflow(Logger):
    @staticmethod
    def check() -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:"
        for name in ("mlflow", *["sqlalchemy", "alembic"] * uri.startswith("sqlite:")):
            if importlib.util.find_spec(name) is None:
                raise ConfigError(
                    f"log.to names mlflow, and {name} is not installed. "
                    "Run: pip install 'steady-trainer[mlflow]'"
                )

    def __init__(self, start: Start) -> None:
        settings = {
            k: v for k, v in flatten(start.config).items() if not has_role(k, Role.LAUNCH_ONLY)
        }
        self._is_down = False
        self._uploader = subprocess.Popen(
            # With -P, this very file cannot take the place of the mlflow package.
            [sys.executable, "-P", Path(__file__).with_name("mlflow_uploader.py")],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"MLFLOW_DISABLE_TELEMETRY": "true", **os.environ},
            start_new_session=True,  # out of reach of Ctrl-C, so that it can send the rest
        )
        assert self._uploader.stdout
        self._reports = self._uploader.stdout
        os.set_blocking(self._reports.fileno(), False)
        folder, cache = str(start.folder.resolve()), str(cache_root())
        self._send({"folder": folder, "cache": cache, "settings": settings, "step": start.step})

    def record(self, record: Record) -> None:
        self._pass_on_reports()

    def close(self, status: str) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):  # the second Ctrl-C waits for nothing
            return
        self._send({"status": status})
        wait = SECONDS_TO_WAIT_WHEN_STOPPED if status == "stopped" else SECONDS_TO_WAIT
        started = time.monotonic()
        while self._uploader.poll() is None:
            self._pass_on_reports()
            if time.monotonic() - started > (1 if self._is_down else wait):
                break
            time.sleep(0.02)
        self._pass_on_reports()
        if self._uploader.poll() is None:
            log.warning(
                "MLflow is not up to date. The upload goes on, for a minute if it is stuck."
            )
        elif self._uploader.returncode:
            log.warning("MLflow is not up to date. metrics.jsonl has every record.")
        assert self._uploader.stdin
        self._uploader.stdin.close()
        self._reports.close()

    def _send(self, message: dict[str, object]) -> None:
        assert self._uploader.stdin
        with suppress(OSError):  # it has died, which `close` reports
            self._uploader.stdin.write(json.dumps(message, default=str).encode() + b"\n")

    def _pass_on_reports(self) -> None:
        for line in (self._reports.read() or b"").decode(errors="replace").splitlines():
            kind, _, text = line.partition(" ")
            self._is_down = kind == "down"
            if self._is_down:
                log.warning("MLflow cannot be reached, and training goes on without it: %s", text)
            else:
                log.info("MLflow: %s", text)
