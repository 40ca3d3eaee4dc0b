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
from trainer.errors import ConfigError
from trainer.loggers.base import Record, Sink, Start
from trainer.utils.console import log
from trainer.utils.ownership import Ownership

SECONDS_TO_WAIT = 30  # A run's end waits this long for a tracker that seems to work.
SECONDS_TO_WAIT_WHEN_STOPPED = 10
START_UPLOADER = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from trainer.loggers.mlflow_uploader import main; main()"
)


class MLflow(Sink):
    @staticmethod
    def check() -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:"
        needed = ["mlflow", "sqlalchemy", "alembic"] if uri.startswith("sqlite:") else ["mlflow"]
        for name in needed:
            if importlib.util.find_spec(name) is None:
                raise ConfigError(
                    f"log.to names mlflow, and {name} is not installed. "
                    "Run: pip install 'steady-trainer[mlflow]'"
                )
        is_path = os.environ.get("MLFLOW_EXPERIMENT_NAME", "").startswith("/")
        is_databricks = uri.partition(":")[0] == "databricks"
        if is_databricks and not (is_path or os.environ.get("MLFLOW_EXPERIMENT_ID")):
            raise ConfigError(
                "Databricks names an MLflow experiment by its path in the workspace. Set "
                "MLFLOW_EXPERIMENT_NAME=/Users/YOUR_LOGIN/trainer, or MLFLOW_EXPERIMENT_ID."
            )

    def __init__(self, start: Start) -> None:
        settings = {
            k: v for k, v in flatten(start.config).items() if not has_role(k, Role.LAUNCH_ONLY)
        }
        self._is_down = False
        self._uploader = subprocess.Popen(
            # With -P, a user's file cannot take the place of a module.
            [sys.executable, "-P", "-c", START_UPLOADER, Path(__file__).parents[2]],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"MLFLOW_DISABLE_TELEMETRY": "true", **os.environ},
            start_new_session=True,  # Ctrl-C must not reach it, so that it can send the rest.
        )
        assert self._uploader.stdin and self._uploader.stdout
        self._requests, self._reports = self._uploader.stdin, self._uploader.stdout
        os.set_blocking(self._reports.fileno(), False)
        folder = {"folder": start.folder.resolve(), "inode": Ownership.of(start.folder).inode}
        self._send(folder | {"settings": settings, "step": start.step})

    def record(self, record: Record) -> None:
        self._pass_on_reports()

    def close(self, status: str) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):  # A second Ctrl-C waits for nothing.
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
        self._requests.close()
        self._reports.close()

    def _send(self, message: dict[str, object]) -> None:
        with suppress(OSError):  # If the uploader has died, `close` reports it.
            self._requests.write(json.dumps(message, default=str).encode() + b"\n")

    def _pass_on_reports(self) -> None:
        for line in (self._reports.read() or b"").decode(errors="replace").splitlines():
            kind, _, text = line.partition(" ")
            self._is_down = kind == "down"
            if self._is_down:
                log.warning("MLflow cannot be reached, and training goes on without it: %s", text)
            else:
                log.info("MLflow: %s", text)
