"""Continues a run from a checkpoint. Each changed setting is applied or refused."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch

from trainer.checkpoint.format import Checkpoint
from trainer.config.schema import OF_THE_LAUNCH, Config, flatten
from trainer.errors import ConfigError, TrainerError
from trainer.optim.build import OptimizerRecipe
from trainer.parallel.world import World
from trainer.runs.build import VALIDATION_DATA, build
from trainer.runs.recipes import Recipes, read_optimizer
from trainer.runs.weights import load_exactly
from trainer.training.progress import Progress
from trainer.training.state import Training
from trainer.utils.console import log

START_ANEW = "To start a new run from these weights, use init_from= in place of resume=."

# Settings that say how a process runs, and not what it computes.
_OF_NO_CONSEQUENCE = (
    *OF_THE_LAUNCH,
    "train.workers",
    "device",
    "parallel.",
    "log.",
    "checkpoint.",
)
# What these name is compared by content.
_PLACES = ("task.train", "task.val", "task.model", "task.name", "task._object_")
_USED_UP_AT_THE_START = ("initial_accumulator_value",)

Changes = dict[str, tuple[Any, Any]]


def changes_since(checkpoint: Checkpoint, config: Config) -> Changes:
    """The settings that differ from the checkpoint's, each with its old and its new value."""
    return changes_between(checkpoint.read("run")["config"], config)


def changes_between(saved: Mapping[str, Any], config: Config) -> Changes:
    old, new = flatten(saved), flatten(config.saved())
    pairs = {key: (old.get(key), new.get(key)) for key in new | old if key not in OF_THE_LAUNCH}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def is_of_consequence(changes: Changes) -> bool:
    return any(not key.startswith(_OF_NO_CONSEQUENCE) for key in changes)


def resume(recipes: Recipes, world: World, checkpoint: Checkpoint) -> Training:
    saved, changes = checkpoint.read("run"), changes_since(checkpoint, recipes.config)
    _check_settings(recipes, saved, changes)
    training = build(recipes, world, Progress.restored(checkpoint.read("progress")))
    new_validation = _check_content(saved["identity"]["content"], training.identity["content"])
    schedule = checkpoint.read("schedule")
    _check_length(training, schedule["total_steps"], changes)

    own_part = training.engine.own_part
    load_exactly(training.task, training.model, checkpoint.read("model", own_part), START_ANEW)
    for name, part in training.optional_state().items():
        if name in checkpoint.parts and not (name == "scaler" and _touches(changes, "amp.")):
            part.load_state_dict(checkpoint.read(name, own_part if name == "ema" else None))
    for name, state in checkpoint.read("callbacks").items():
        if name in training.callbacks and f"callbacks.{name}._target_" not in changes:
            training.callbacks[name].load_state_dict(state)

    log.info("Resuming from %s.", checkpoint.path)
    for key, (old, new) in changes.items():
        log.info("  %s: %s -> %s", key, *(json.dumps(v, ensure_ascii=False) for v in (old, new)))
    same_metric = not new_validation and saved["monitor"] == training.monitored
    _restore_rates(training, checkpoint, schedule, changes, same_metric)
    if not same_metric:
        _forget_best(training)
    if _touches(changes, "callbacks."):
        training.progress.stop_requested = False
    _check_something_is_left(training, changes)
    return training


def _restore_rates(
    training: Training,
    checkpoint: Checkpoint,
    saved: dict[str, Any],
    changes: Changes,
    same_metric: bool,
) -> None:
    schedule = training.step.schedule
    same = (
        not _touches(changes, "optim.", "sched.")
        and saved["total_steps"] == training.total_steps
        and (same_metric or not schedule.takes_metric)
    )
    state = checkpoint.read("optimizer", training.engine.own_part)
    training.optimizer_state.load_state_dict(state, same_settings=same)
    if same:
        schedule.load_state_dict(saved)
        return
    schedule.seek(saved, same_metric)
    if (lr := schedule.rates()["lr"]) != saved["lr"]:
        log.info("  The next step's lr jumps from %.3g to %.3g.", saved["lr"], lr)


def _check_settings(recipes: Recipes, saved: Mapping[str, Any], changes: Changes) -> None:
    """Refuses what can be refused before anything loads."""
    old_class, new_class = saved["identity"]["optimizer"], recipes.optimizer.entry.name
    if old_class != new_class:
        raise ConfigError(f"This run has the state of {old_class}, not {new_class}. {START_ANEW}")
    fixed = [*getattr(recipes.optimizer.trial(), "fixed_settings", ()), *_USED_UP_AT_THE_START]
    for key in ("seed", "init_from", *(f"optim.{name}" for name in fixed)):
        if key in changes:
            raise ConfigError(
                f"{key} has had its effect, and cannot change from {changes[key][0]} to "
                f"{changes[key][1]} in the middle of a run. {START_ANEW}"
            )
    names = [str(name).rpartition(".")[2] for name in changes.get("task.name", ())]
    if len(set(names)) > 1:
        raise ConfigError(f"This run's task is {names[0]}, not {names[1]}. {START_ANEW}")
    if _touches(changes, "optim.") and not _state_carries_over(saved["config"], recipes.optimizer):
        keys = ", ".join(key for key in changes if key.startswith("optim."))
        raise ConfigError(
            f"With the new {keys}, {new_class} needs state that this run has not kept. {START_ANEW}"
        )


def _state_carries_over(old_config: Mapping[str, Any], recipe: OptimizerRecipe) -> bool:
    """Tries the new settings on a stand-in's old state: `amsgrad`, for one, would lack a tensor."""
    try:
        old = read_optimizer(old_config["optim"], old_config["seed"]).trial()
        parameter = old.param_groups[0]["params"][0]
        parameter.grad = torch.ones_like(parameter)
        old.step()
    except (TrainerError, TypeError, RuntimeError):  # it cannot step on a stand-in
        return True
    new = recipe.trial()
    successor = new.param_groups[0]["params"][0]
    successor.grad, new.state[successor] = parameter.grad, copy.deepcopy(old.state[parameter])
    try:
        new.step()
    except KeyError:
        return False
    return True


def _check_content(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Refuses other data or another model. Returns whether the validation data is new."""
    for what in {**old, **new}:
        if old.get(what) != new.get(what) and what != VALIDATION_DATA:
            both = what == "training data" and old.get(VALIDATION_DATA) != new.get(VALIDATION_DATA)
            why = " Rows that were held out cannot join it." * both
            raise ConfigError(
                f"The {what} is not what this run was trained with.{why} {START_ANEW}"
            )
    return old.get(VALIDATION_DATA) != new.get(VALIDATION_DATA)


def _check_length(training: Training, old_total: int, changes: Changes) -> None:
    progress, train = training.progress, training.config.train
    past_epochs = train.epochs and progress.rows_seen > training.order.rows_in(train.epochs)
    if training.total_steps < progress.step or (past_epochs and "train.epochs" in changes):
        raise ConfigError(
            f"The run is at step {progress.step} of {old_total}, which is past the new length. "
            "Give a longer one, or resume an earlier checkpoint."
        )


def _check_something_is_left(training: Training, changes: Changes) -> None:
    progress, patience = training.progress, training.config.eval.patience
    ends_here = progress.step >= training.total_steps
    too_late: tuple[str, ...] = ("optim.", "sched.", "train.", "compile")
    if not training.evaluator or progress.evaluated_step == progress.step:
        too_late += ("task.", "amp.", "accum.", *("eval.", "callbacks.") * ends_here)
    harmless = (*_OF_NO_CONSEQUENCE, *_PLACES)
    keys = ", ".join(k for k in changes if k.startswith(too_late) and not k.startswith(harmless))
    shortened = _touches(changes, "train.steps", "train.epochs")
    if keys and ends_here and not shortened:
        raise ConfigError(
            f"The run has taken all its {progress.step} steps, so {keys} would have no effect. "
            f"To train on, add train.steps={2 * progress.step} or another length."
        )
    out_of_patience = patience and progress.evaluations_without_gain >= patience
    if keys and not ends_here and (out_of_patience or progress.stop_requested):
        lift = "a larger eval.patience" if out_of_patience else "callbacks.NAME=null"
        raise ConfigError(f"The run stopped early, so {keys} would have no effect. Add {lift}.")


def _forget_best(training: Training) -> None:
    progress = training.progress
    if progress.step >= training.total_steps:
        progress.evaluated_step = 0  # the last evaluation is due again
    if progress.best:
        log.info("  The monitored metric or its data is new, so the best so far no longer counts.")
    progress.best, progress.evaluations_without_gain = None, 0
    progress.metrics = {k: v for k, v in progress.metrics.items() if not k.startswith("val/")}


def _touches(changes: Changes, *prefixes: str) -> bool:
    return any(key.startswith(prefixes) for key in changes)
