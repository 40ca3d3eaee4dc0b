"""The process that copies a run's history to MLflow.

It reads two lines of JSON from stdin: the run, and at the end its status. It writes a line to
stdout whenever the tracker comes up or goes down.
"""

import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from trainer.data.cache import cache_root
from trainer.loggers.history import HISTORY, TEXTS
from trainer.utils.files import staged_write
from trainer.utils.locks import locked
from trainer.utils.ownership import Ownership

SECONDS_BETWEEN_UPLOADS = 2
SECONDS_BETWEEN_RETRIES = 10
SECONDS_STUCK_AFTER_THE_END = 60
RECORDS_PER_UPLOAD = 50
# MLflow's own retries take minutes. The user's variables come first.
PATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}

STATUSES = {"finished": "FINISHED", "early_stopped": "FINISHED", "failed": "FAILED"}


class Upload:
    """One connection. It asks the tracker what is there, so it can start over after any fault."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], step: int, ownership: Ownership | None = None
    ) -> None:
        import mlflow

        self._folder, self._positions = folder, {HISTORY: 0, TEXTS: 0}
        self._ownership = ownership or Ownership.of(folder)
        self.uri = re.sub(r"//[^/]*@", "//", mlflow.get_tracking_uri())  # This drops a password.
        with ExitStack() as locks:
            if self.uri.startswith("sqlite:"):  # Two runs that create it at once would break it.
                with suppress(OSError):
                    locks.enter_context(locked(cache_root() / "mlflow.lock"))
            self._client = mlflow.MlflowClient()
            run = self._earlier_run() or self._new_run()
        self.run_id = run.info.run_id
        self._client.update_run(self.run_id, "RUNNING")
        self._client.set_tag(self.run_id, "run_dir", _text(str(self._folder)))
        self._log_settings(run, settings, step)
        self._sent = {
            (name, each.step, str(each.value))
            for name in ("train/loss", "val/loss")
            for each in self._client.get_metric_history(self.run_id, name)
        }

    def send_new_records(self) -> Iterator[None]:
        """Yields after each batch."""
        from mlflow.entities import Metric

        while records := self._read(HISTORY):
            now = int(1000 * time.time())
            metrics = [
                Metric(_name(key), _number(value), now, record["step"])
                for record in records
                if not self._was_sent(record)
                for key, value in record.items()
                if key != "step"
            ]
            self._client.log_batch(self.run_id, metrics, synchronous=True)
            yield

    def send_new_texts(self) -> Iterator[None]:
        """Yields after each. A text is an artifact, which a repeated step replaces."""
        while (self._folder / TEXTS).exists() and (records := self._read(TEXTS)):
            for record in records:
                file = f"{_name(record['name'])}/step-{record['step']:08d}.txt"
                self._client.log_text(self.run_id, record["text"], file)
                yield

    def end(self, status: str) -> None:
        self._client.set_tag(self.run_id, "status", status)
        self._client.set_terminated(self.run_id, STATUSES.get(status, "KILLED"))

    def _earlier_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if self._ownership.is_lost() or not (run_id := _run_id_in(self._folder)):
            return None
        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":  # The run is in another tracker.
                return None
            raise
        # A folder that was moved is the same run. One that was copied is a new one.
        home = Path(run.data.tags.get("run_dir", self._folder))
        is_copy = _run_id_in(home) == run_id and not home.samefile(self._folder)
        return None if is_copy or run.info.lifecycle_stage != "active" else run

    def _new_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trainer"
            try:
                found = self._client.get_experiment_by_name(name)
                experiment = found.experiment_id if found else self._client.create_experiment(name)
            except MlflowException as error:
                # Another job may have just created it.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
                experiment = self._client.get_experiment_by_name(name).experiment_id
        name = _text(f"{self._folder.parent.name}/{self._folder.name}")[-250:]
        run = self._client.create_run(experiment, run_name=name)
        if not self._ownership.is_lost():
            with staged_write(self._folder / "mlflow.json") as staged:
                staged.write_text(json.dumps({"run_id": run.info.run_id}) + "\n")
        return run

    def _log_settings(self, run: Any, settings: dict[str, Any], step: int) -> None:
        """MLflow's parameters cannot change, so a resume's changes become tags."""
        from mlflow.entities import Param, RunTag

        params, tags = [], []
        for key, value in ((_name(key), _text(value)) for key, value in settings.items()):
            changed = run.data.tags.get(f"changed.{key}", "").rpartition(" after step ")[0]
            if key not in run.data.params:
                params.append(Param(key, value))
            elif value != (changed or run.data.params[key]):
                tags.append(RunTag(f"changed.{key}", f"{value} after step {step}"))
        self._client.log_batch(self.run_id, params=params, tags=tags, synchronous=True)

    def _was_sent(self, record: dict[str, Any]) -> bool:
        """After a crash the run repeats some steps, and MLflow cannot delete a point."""
        name = "val/loss" if "val/loss" in record else "train/loss"
        return (name, record["step"], str(_number(record.get(name)))) in self._sent

    def _read(self, name: str) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = []
        if self._ownership.is_lost():  # The history at that path is another run's.
            return records
        with (self._folder / name).open("rb") as file:
            file.seek(self._positions[name])
            while len(records) < RECORDS_PER_UPLOAD and (line := file.readline()).endswith(b"\n"):
                self._positions[name] += len(line)
                with suppress(ValueError):
                    records.append(json.loads(line))
        return records


class StatusWatcher(threading.Thread):
    """Waits for the run's status, and then ends this process if it makes no more progress."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.status, self.reached, self.progressed = "killed", threading.Event(), threading.Event()

    def run(self) -> None:
        with suppress(ValueError):  # No line comes if the trainer is killed.
            self.status = json.loads(sys.stdin.readline())["status"]
        self.reached.set()
        while self.progressed.wait(SECONDS_STUCK_AFTER_THE_END):
            self.progressed.clear()
        os._exit(1)


def follow(start: dict[str, Any], watcher: StatusWatcher, report: Any) -> bool:
    """Uploads until the run has ended. Returns whether the tracker has it all."""
    ownership, upload = _ownership(start), None
    while True:
        is_last = watcher.reached.is_set()
        try:
            upload = upload or Upload(ownership.path, start["settings"], start["step"], ownership)
            for _ in upload.send_new_records():
                watcher.progressed.set()
            if is_last:
                upload.end(watcher.status)
            # These come last, as the artifact store may be down while the tracker is up.
            for _ in upload.send_new_texts():
                watcher.progressed.set()
            report("up", f"run {upload.run_id} in {upload.uri}")
        except Exception as error:
            upload = None
            report("down", re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))[:300])
        if is_last:
            return upload is not None
        watcher.reached.wait(SECONDS_BETWEEN_UPLOADS if upload else SECONDS_BETWEEN_RETRIES)


def main() -> None:
    # A job scheduler signals every process, and this one has the run's last records to send.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    os.environ.update(PATIENCE | os.environ)
    start, watcher = json.loads(sys.stdin.readline()), StatusWatcher()
    watcher.start()
    reports, last_state = os.dup(1), ""
    os.dup2(2, 1)  # MLflow prints links of its own, which must not get among the reports.

    def report(state: str, text: str) -> None:
        nonlocal last_state
        if state != last_state:
            last_state = state
            with suppress(OSError):  # The trainer may have exited.
                os.write(reports, f"{state} {text}\n".encode(errors="replace"))

    if _ownership(start).is_lost():
        os._exit(1)
    # The uploader of the launch before this one may still be at work.
    with locked(Path(start["folder"], ".mlflow.lock")):
        is_complete = follow(start, watcher, report)
    os._exit(0 if is_complete else 1)  # Unlike sys.exit, this waits for no thread of MLflow's.


def _ownership(start: dict[str, Any]) -> Ownership:
    return Ownership(Path(start["folder"]), start["inode"])


def _run_id_in(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((folder / "mlflow.json").read_bytes())["run_id"])
    return None


def _name(key: str) -> str:
    """MLflow takes only some characters, and nothing that could be another path."""
    parts = re.sub(r"[^\w./ -]", "_", key)[:240].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()[:4000]


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)
