"""One process's part in a run: claim a folder, build or resume, train, report."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trainer.config.schema import seconds_in
from trainer.errors import ConfigError, TrainerError, TrainingFailed
from trainer.loggers.base import Logger, Start
from trainer.loggers.history import History
from trainer.loggers.terminal import Terminal
from trainer.parallel.world import World, join
from trainer.runs.build import build, calibrate
from trainer.runs.claim import ClaimedFolder
from trainer.runs.folder import RunFolder, Summary
from trainer.runs.recipes import Recipes
from trainer.runs.report import as_table, facts, report_end
from trainer.runs.request import RunRequest, as_yaml, config_in
from trainer.runs.resume import changes_between, changes_since, is_of_consequence, resume
from trainer.task import Task
from trainer.training.loop import Loop
from trainer.training.state import Training
from trainer.training.stopping import Interruptions
from trainer.utils.console import Messages, log, messages
from trainer.utils.files import writing_to
from trainer.utils.memory import collected_rarely


@dataclass(frozen=True)
class RunResult:
    summary: Summary
    signal: int = 0  # the one that stopped the run, if any


def train(
    request: RunRequest,
    started: float,
    task: Task | None = None,
    announce: Callable[[RunFolder], None] = lambda _: None,
) -> RunResult:
    """One process's part in a run. The time limit counts from `started`, a `time.time()`."""
    with collected_rarely():
        recipes = Recipes.read(request.config, task)
    with (
        join(request.config) as world,
        messages(quiet=not world.is_main) as shown,
        ExitStack() as locks,
    ):
        site = world.on_main(lambda: ClaimedFolder.claim(request, locks))
        if summary := world.on_main(lambda: _already_complete(site, recipes)):
            log.info("The run in %s is complete, so there is nothing to do.", site.folder.path)
            return RunResult(summary)
        training = _prepare(recipes, world, site)
        announce(site.folder)
        ending = _run_loop(recipes, training, site, shown, started)
        report_end(ending.summary, request.config, recipes.task, request.in_sweep)
        return ending


def _already_complete(site: ClaimedFolder, recipes: Recipes) -> Summary | None:
    summary, checkpoint = site.folder.summary(), site.checkpoint
    if summary and not checkpoint and summary.status not in ("running", "failed"):
        changes = changes_between(config_in(site.folder) or {}, recipes.config)
        if summary.is_complete and not is_of_consequence(changes):
            return summary
        raise ConfigError(
            f"The run in {site.folder.path} reached step {summary.step}, but its checkpoints are "
            "gone. Starting again would erase its records: remove the folder, or choose another."
        )
    if not (summary and summary.is_complete and checkpoint and checkpoint.step == summary.step):
        return None
    changes = changes_since(checkpoint, recipes.config)
    # A tracker that is new to the run can still be given its history.
    return None if is_of_consequence(changes) or "log.to" in changes else summary


@collected_rarely()
def _prepare(recipes: Recipes, world: World, site: ClaimedFolder) -> Training:
    training = resume(recipes, world, site.checkpoint) if site.checkpoint else build(recipes, world)
    log.info("%s\n", as_table(facts(recipes, training) | {"folder": str(site.folder.path)}))
    stop_after, step = recipes.config.train.stop_after, training.progress.step
    if stop_after is not None and stop_after < step:
        raise ConfigError(f"train.stop_after={stop_after} has passed: the run is at step {step}.")
    if site.checkpoint is None:
        calibrate(training)
    return training


def _run_loop(
    recipes: Recipes, training: Training, site: ClaimedFolder, shown: Messages, started: float
) -> RunResult:
    limit, world = training.config.train.time_limit, training.engine.world
    interruptions = Interruptions(started + seconds_in(limit) if limit else None)
    loggers: list[Logger] = []
    loop, status = Loop(training, site.folder, loggers, interruptions), "failed"

    def open_folder() -> None:
        in_step = site.prepare(training.progress)
        loop.write_summary("running")
        site.folder.write("config.yaml", as_yaml(training.config.saved()))
        shown.copy_to(site.folder.path / "train.log")
        with writing_to(site.folder.path):
            loggers.extend(_loggers(recipes, training, site, in_step))

    with interruptions.listening():
        world.on_main(open_folder)
        try:
            status = loop.run()
            summary = loop.write_summary(status)  # before a tracker can keep it waiting
        except Exception as error:
            _record_failure(loop, error)
            raise
        finally:
            for logger in loggers:
                logger.close(status)
        return RunResult(summary, loop.signal if status == "stopped" else 0)


def _loggers(
    recipes: Recipes, training: Training, site: ClaimedFolder, in_step: bool
) -> list[Logger]:
    config, step, total = training.config, training.progress.step, training.total_steps
    unchanged = site.checkpoint is not None and not changes_since(site.checkpoint, config)
    start = Start(site.folder.path, config.saved(), step, in_step and unchanged)
    trackers = [tracker(start) for tracker in recipes.trackers]
    last_step = min(total, config.train.stop_after or total)
    return [History(site.folder.path), *trackers, Terminal(step, total, last_step)]


def _record_failure(loop: Loop, error: Exception) -> None:
    explained = isinstance(error, TrainerError | TrainingFailed)
    log.debug("%s", error if explained else traceback.format_exc())
    with suppress(TrainingFailed, OSError):  # the first failure is the one to show
        loop.write_summary("failed", str(error) if explained else repr(error))
    try:
        loop.saver.store.wait()
    except TrainingFailed as failure:
        log.warning("%s", failure)
    except RuntimeError:
        log.warning("A checkpoint could not be completed, as another process has ended.")
