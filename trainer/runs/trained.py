"""Opens a run after training, for `trainer eval`, `predict` and `export`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.locate import find_checkpoint
from trainer.checkpoint.weights import final_weights
from trainer.config.changes import Changes
from trainer.config.compose import compose
from trainer.config.roles import Role, TaskDeclaration
from trainer.config.schema import Config, has_role
from trainer.errors import ConfigError
from trainer.registry import SHIPPED_TASKS
from trainer.runs.build import build_model
from trainer.runs.recipes import make_task
from trainer.runs.request import saved_config
from trainer.task import Task
from trainer.training.weights import load_exactly
from trainer.utils.console import log
from trainer.utils.files import user_path

_READ_BY = {
    "eval": Role.READ_BY_EVAL,
    "predict": Role.READ_BY_PREDICT,
    "export": Role.READ_BY_EXPORT,
}


@dataclass(frozen=True)
class TrainedRun:
    """A checkpoint, with the config that it was saved with and the command's overrides."""

    checkpoint: Checkpoint
    config: Config

    @classmethod
    def open(cls, command: str, run: str, which: str | None, words: Sequence[str]) -> "TrainedRun":
        checkpoint = find_checkpoint(run, which)
        saved = saved_config(checkpoint.path)
        saved["device"] = "auto"  # The weights may be used on another machine.
        config = compose(words, saved=saved)
        changed = [key for key in ("run_dir", "resume") if getattr(config, key)]
        for key in [*Changes.between(checkpoint.read("run")["config"], config), *changed]:
            if not _takes_effect(key, command, config):
                raise ConfigError(f"{key} has no effect on `trainer {command}`. Remove it.")
        averaged = ", with its averaged weights" if "ema" in checkpoint.parts else ""
        log.info("Using %s, step %d%s.", _name(checkpoint, run, which), checkpoint.step, averaged)
        return cls(checkpoint, config)

    def load(self) -> tuple[Task, nn.Module]:
        task = make_task(self.config)
        task.restore(self.checkpoint.read("assets"))
        if hasattr(task, "load_state_dict") and "task" in self.checkpoint.parts:
            task.load_state_dict(self.checkpoint.read("task"))
        model = build_model(task, self.config.seed)
        advice = "Remove the overrides that change the model."
        load_exactly(task, model, final_weights(self.checkpoint), advice)
        return task, model.eval()


def _takes_effect(key: str, command: str, config: Config) -> bool:
    section, _, name = key.partition(".")
    declared = TaskDeclaration.of_section(config.task).roles
    # A user's own task, even a subclass, may read any of its settings at any time.
    if section != "task" or config.task["name"] not in SHIPPED_TASKS or not declared:
        return has_role(key, _READ_BY[command])
    role = declared.get(name, Role.NONE)
    if Role.BASE_MODEL in role:
        return bool(config.task.get("lora"))
    if Role.LABELLED_DATA in role:
        return command == "eval"
    return command != "export" and Role.TRAINING_ONLY not in role


def _name(checkpoint: Checkpoint, run: str, which: str | None) -> str:
    if user_path(run).samefile(checkpoint.path) or which not in (None, "best", "last"):
        return "the checkpoint"
    return f"the {'best' if checkpoint.step == checkpoint.best_step else 'last'} checkpoint"
