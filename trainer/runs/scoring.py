"""Readies a trained run's model for scoring, as its own evaluations had it."""

from functools import partial

from torch import nn

from trainer.checkpoint.locate import find_weights
from trainer.checkpoint.weights import final_weights
from trainer.data.loader import BatchLoader
from trainer.parallel.engine import Engine
from trainer.parallel.world import World
from trainer.runs.build import make_evaluator
from trainer.runs.caps import make_fitter
from trainer.runs.choices import apply_choices, choose_after_training
from trainer.runs.reference import score_new_rows
from trainer.runs.trained import TrainedRun
from trainer.task import Task
from trainer.training.evaluation import Evaluator
from trainer.training.frozen import cast_frozen_models, place_frozen_models
from trainer.training.precision import Precision
from trainer.training.progress import Progress
from trainer.training.weights import load_exactly


def evaluator_of(
    trained: TrainedRun, task: Task, model: nn.Module, loader: BatchLoader, world: World
) -> Evaluator:
    config = trained.config
    engine = Engine(task, model, world, config.parallel)
    precision = Precision(config.amp, world.device)
    place_frozen_models(task, model, config.seed, world.device)
    cast_frozen_models(task, precision.dtype)
    choices = choose_after_training(config, task, model, trained.checkpoint.read("run"))
    apply_choices(loader, choices, world.device.type)
    fitter = make_fitter(loader, [loader], config, choices, Progress())
    evaluator = make_evaluator(engine, loader, precision, config, fitter)
    if score_new_rows([evaluator], partial(find_weights, trained.run, 0)):
        load_exactly(task, model, final_weights(trained.checkpoint), "Run the command again.")
    return evaluator
