"""`trainer eval`: scores a run's weights, or those of each run of a sweep, and prints JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.cli.class_tables import as_text, draw_confusions
from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.mirror.contents import is_remote
from trainer.parallel.device import choose_device
from trainer.parallel.world import World
from trainer.runs.folder import RunFolder
from trainer.runs.loaders import make_loader
from trainer.runs.overrides import check_held_out, check_same_model
from trainer.runs.scoring import evaluator_of
from trainer.runs.trained import TrainedRun
from trainer.training.kernel_flags import kernel_flags
from trainer.utils.console import log, print_result
from trainer.utils.files import user_path
from trainer.utils.formatting import counted, json_safe


def evaluate(
    run: str,
    which: str | None,
    words: Sequence[str],
    report: bool = False,
    plot: Path | None = None,
) -> None:
    if not (jobs := _jobs_of_sweep(run)):
        _evaluate(run, which, words, report, plot, {})
        return
    if plot:
        raise ConfigError(f"--plot draws one run, and {run} has several. Give one, as {jobs[0]}.")
    unsaved = [job for job in jobs if not any(RunFolder(job).checkpoints.glob("step-*"))]
    for job in (job for job in jobs if job not in unsaved):
        _evaluate(str(job), which, words, report, None, {"run": str(job)})
    for job in unsaved:
        log.warning("%s has no checkpoint.", job)
    if unsaved:
        raise CheckpointError(f"{counted(len(unsaved), 'run')} could not be scored.")


def _jobs_of_sweep(run: str) -> list[Path]:
    if is_remote(run) or RunFolder(folder := user_path(run)).summary():
        return []
    return sorted(path.parent for path in folder.glob("*/summary.json"))


def _evaluate(
    run: str,
    which: str | None,
    words: Sequence[str],
    report: bool,
    plot: Path | None,
    fields: dict[str, Any],
) -> None:
    trained = TrainedRun.open("eval", run, which, words)
    config, world = trained.config, World(choose_device(trained.config.device))
    task, model = trained.load()
    if config.task.get("val") is not None:
        task._before_reading_input([*trained.changes])
    if not (loader := make_loader(task, "val", config, world)):
        raise DataError("This run has no validation data. Give some with task.val=FILE.")
    check_held_out(trained, task)
    check_same_model(trained, task, model, loader)
    outputs: dict[str, Any] = {}
    with kernel_flags(config.deterministic):
        evaluator = evaluator_of(trained, task, model, loader, world)
        evaluator.on_outputs = outputs.update
        metrics = evaluator() or {}
    fields |= {"step": trained.checkpoint.step, "rows": len(loader), **metrics}
    print(json.dumps(json_safe(fields)), flush=True)
    if not (report or plot):
        return
    if (by_class := task._report_by_class(outputs)) is None:
        raise ConfigError("--report and --plot need classes, as classify and tag have.")
    if report:
        print_result(f"\n{as_text(by_class)}")
    if plot and by_class.confusions is None:
        raise ConfigError("--plot draws a confusion matrix, which needs one class for each row.")
    if plot:
        draw_confusions(by_class, plot)
