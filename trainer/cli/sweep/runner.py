"""The function that Hydra calls for each job, in this process or in one of a launcher's."""

import gc
import json
import math
import os
import platform
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from trainer.cli.sweep.jobs import Job, Jobs
from trainer.cli.sweep.requeue import saving_before_requeue
from trainer.cli.sweep.signals import (
    Stopped,
    handle,
    handled_by,
    never_missed,
    raise_stopped,
    stopped_by,
)
from trainer.errors import ConfigError, TrainerError, TrainingFailed
from trainer.runs.folder import RunFolder, Summary
from trainer.runs.launch import launch
from trainer.utils.console import log, messages, show

_DIRECTIONS = {"min": "minimize", "max": "maximize"}


@dataclass(frozen=True)
class JobResult:
    name: str  # of the job's folder
    status: int  # what the single command would have exited with
    error: str = ""


@dataclass(frozen=True)
class Runner:
    jobs: Jobs
    count: int | None  # unknown if a plugin chooses the jobs
    mailbox: Path  # a folder for the jobs' outcomes and for the request to stop
    _parent: tuple[str, int] = field(default_factory=lambda: _this_process())

    @property
    def stop_marker(self) -> Path:
        return self.mailbox / "stop"

    def outcomes(self) -> list[JobResult]:
        return [JobResult(**json.loads(each.read_bytes())) for each in self.mailbox.glob("*.json")]

    def __call__(self, _: Any) -> float:
        """Runs one job, and returns its monitored metric for the sweeper."""
        hydra: Any = HydraConfig.get()
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        job = self.jobs.chosen(overrides)
        title = f"Job {hydra.job.num + 1}{f' of {self.count}' if self.count else ''}"
        if _this_process() == self._parent:
            with handled_by(raise_stopped), never_missed():
                outcome = self._attempt(job, title)
            if outcome.status > 128:
                raise Stopped(outcome.status - 128)
        else:
            with saving_before_requeue(lambda: outcome.status <= 128):
                outcome = self._attempt_in_worker(job, title)
        summary = RunFolder(job.path).summary()
        direction = hydra.sweeper.get("direction")
        return _score(summary, outcome, getattr(direction, "name", direction))

    def _attempt_in_worker(self, job: Job, title: str) -> JobResult:
        try:
            handle(raise_stopped)
            if self.stop_marker.exists():
                return JobResult(job.path.name, 128 + 15)
            with stopped_by(self.stop_marker):
                return self._attempt(job, title)
        except Stopped as stop:  # before the first step, so there was nothing to save
            return self._post(JobResult(job.path.name, 128 + stop.number))
        finally:
            # A pool whose idle worker dies kills the others, which may be saving.
            handle(lambda *_: None)

    def _attempt(self, job: Job, title: str) -> JobResult:
        name = job.path.name
        with messages() as shown:
            shown.forget()
            log.info("\n%s: %s", title, name)
            try:
                job.note_origin(self.jobs.words.config_dirs)
                ending = launch(job.request(self.jobs.words.config_dirs), time.time())
                outcome = JobResult(name, 128 + ending.signal if ending.signal else 0)
            except (TrainerError, TrainingFailed) as error:
                show(f"Error: {error}", "red")
                outcome = JobResult(name, 2 if isinstance(error, TrainerError) else 1, str(error))
            except Exception as error:  # the user's own code, or a lack of memory
                show(traceback.format_exc().rstrip())
                outcome = JobResult(name, 1, repr(error))
        gc.collect()  # the next job needs this one's memory
        return self._post(outcome)

    def _post(self, outcome: JobResult) -> JobResult:
        with suppress(OSError):  # the sweep may have been killed, and the job's folder has it all
            staged = self.mailbox / f"{outcome.name}.{os.getpid()}"
            staged.write_text(json.dumps(asdict(outcome)))
            staged.replace(self.mailbox / f"{outcome.name}.json")
        return outcome


def _score(summary: Summary | None, outcome: JobResult, direction: object) -> float:
    """The best value of the monitored metric. A job without one gets the worst there is."""
    metric, mode = "train/loss", "min"
    if summary and summary.monitor:
        metric, mode = summary.monitor["metric"], summary.monitor["mode"]
    if summary and direction in _DIRECTIONS.values() and direction != _DIRECTIONS[mode]:
        raise ConfigError(
            f"The sweeper would {direction} {metric}, and so look for the worst run. "
            f"Add hydra.sweeper.direction={_DIRECTIONS[mode]}."
        )
    if summary and not outcome.status:
        value = summary.best["value"] if summary.best else summary.metrics.get(metric)
        if value is not None:
            return float(value)
    return -math.inf if mode == "max" or direction == "maximize" else math.inf


def _this_process() -> tuple[str, int]:
    return platform.node(), os.getpid()
