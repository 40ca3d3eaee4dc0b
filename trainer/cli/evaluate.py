"""`trainer eval`: scores a run's weights, and prints the metrics as JSON."""

import json
from collections.abc import Sequence

from trainer.errors import DataError
from trainer.parallel.device import choose_device
from trainer.parallel.engine import Engine
from trainer.parallel.world import World
from trainer.runs.build import make_evaluator
from trainer.runs.caps import make_fitter
from trainer.runs.choices import apply_choices, choose_after_training
from trainer.runs.loaders import make_loader
from trainer.runs.overrides import check_held_out, check_same_model
from trainer.runs.trained import TrainedRun
from trainer.training.kernel_flags import kernel_flags
from trainer.training.precision import Precision
from trainer.training.progress import Progress
from trainer.utils.formatting import json_safe


def evaluate(run: str, which: str | None, words: Sequence[str]) -> None:
    trained = TrainedRun.open("eval", run, which, words)
    config, world = trained.config, World(choose_device(trained.config.device))
    task, model = trained.load()
    if not (loader := make_loader(task, "val", config, world)):
        raise DataError("This run has no validation data. Give some with task.val=FILE.")
    check_held_out(trained, task)
    check_same_model(trained, task, model, loader)
    engine = Engine(task, model, world, config.parallel)
    choices = choose_after_training(config, task, model, trained.checkpoint.read("run"))
    apply_choices(loader, choices, world.device.type)
    fitter = make_fitter(loader, [loader], config, choices, Progress())
    precision = Precision(config.amp, world.device)
    with kernel_flags(config.deterministic):
        metrics = make_evaluator(engine, loader, precision, config, fitter)() or {}
    print(json.dumps(json_safe({"step": trained.checkpoint.step, "rows": len(loader), **metrics})))
