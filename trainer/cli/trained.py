"""`trainer eval`, `predict` and `export`: using a run's weights after training."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.locate import find_checkpoint
from trainer.checkpoint.weights import final_weights
from trainer.config.compose import compose
from trainer.config.interpolation import FILE_TASKS
from trainer.config.schema import Config
from trainer.data.write import write_rows
from trainer.errors import ConfigError, DataError
from trainer.parallel.engine import Engine
from trainer.parallel.world import World
from trainer.runs.build import build_model, make_evaluator
from trainer.runs.loaders import make_loader
from trainer.runs.recipes import GIVEN_AS_OBJECT, make_task
from trainer.runs.request import as_yaml, saved_config
from trainer.runs.resume import changes_since
from trainer.runs.weights import load_exactly
from trainer.task import Sampling, Task, write_weights
from trainer.training.precision import Precision, choose_device
from trainer.utils.console import log
from trainer.utils.files import user_path
from trainer.utils.formatting import json_safe
from trainer.utils.seeding import derive, seed_everything

# The settings that each command reads. Of a shipped task's, it is known which it does not.
_READS = {
    "eval": ("task.", "device", "amp.", "eval.batch_size", "accum.", "train.workers"),
    "predict": ("task.", "device", "amp.", "seed"),
    "export": ("task.", "device"),
}
_FOR_TRAINING = ("dropout", "lora_dropout", "gradient_checkpointing", "span_penalty")
_FOR_EVALUATING = ("train", "val", "val_fraction", "label")
_OF_THE_BASE_MODEL = ("model", "revision")


@dataclass(frozen=True)
class Trained:
    """A checkpoint, with the config that it was saved with and the command's overrides."""

    checkpoint: Checkpoint
    config: Config

    @classmethod
    def open(cls, command: str, run: str, which: str | None, words: Sequence[str]) -> "Trained":
        checkpoint = find_checkpoint(run, which)
        saved = saved_config(checkpoint.path)
        saved["device"] = "auto"  # the weights may be used on another machine
        config = compose(words, saved=saved)
        changed = [key for key in ("run_dir", "resume") if getattr(config, key)]
        for key in [*changes_since(checkpoint, config), *changed]:
            if not _takes_effect(key, command, config):
                raise ConfigError(f"{key} has no effect on `trainer {command}`. Remove it.")
        averaged = ", with its averaged weights" * ("ema" in checkpoint.parts)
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


def evaluate(run: str, which: str | None, words: Sequence[str]) -> None:
    trained = Trained.open("eval", run, which, words)
    config, world = trained.config, World(choose_device(trained.config.device))
    task, model = trained.load()
    if not (feed := make_loader(task, "val", config, world)):
        raise DataError("This run has no validation data. Give some with task.val=FILE.")
    engine = Engine(task, model, world, config.parallel)
    metrics = make_evaluator(engine, feed, Precision(config.amp, world.device), config)() or {}
    print(json.dumps(json_safe({"step": trained.checkpoint.step, "rows": len(feed), **metrics})))


def predict(
    run: str,
    which: str | None,
    words: Sequence[str],
    prompt: str | None,
    files: tuple[str | None, str | None],
    sampling: Sampling,
) -> None:
    source, output = files
    if (
        source
        and output
        and Path(output).exists()
        and Path(source).exists()
        and Path(source).samefile(output)
    ):
        raise ConfigError(f"--output {output} is the input. Choose another name.")
    trained = Trained.open("predict", run, which, words)
    device = choose_device(trained.config.device)
    task, model = trained.load()
    model.to(device)
    seed_everything(derive(trained.config.seed, "predict"), device)
    with torch.no_grad(), Precision(trained.config.amp, device).autocast():
        if prompt is not None:
            answer = task.predict_text(model, prompt, sampling)
            if isinstance(answer, str):
                encoding = sys.stdout.encoding or "utf-8"
                print(answer.encode(encoding, "backslashreplace").decode(encoding))
            else:
                write_rows([answer], None)
            return
        assert source is not None
        count = write_rows(
            task.predict_file(model, source, sampling), Path(output) if output else None
        )
    if output:
        log.info("Wrote %s rows to %s.", f"{count:,}", output)


def export(run: str, which: str | None, words: Sequence[str], out: str, adapter: bool) -> None:
    folder = user_path(out).resolve()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ConfigError(f"{out} exists and is not an empty folder. Choose another, or remove it.")
    trained = Trained.open("export", run, which, words)
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        _export_into(staging, trained, adapter)
        for path in staging.iterdir():
            if path.is_file():  # safetensors would leave its files private
                path.chmod(staging.stat().st_mode & 0o666)
        staging.replace(folder)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    log.info("Exported to %s: %s", out, ", ".join(sorted(path.name for path in folder.iterdir())))


def _takes_effect(key: str, command: str, config: Config) -> bool:
    section, _, name = key.partition(".")
    if section != "task" or config.task["name"] not in FILE_TASKS:
        return key.startswith(_READS[command])
    if name in _OF_THE_BASE_MODEL:
        return bool(config.task.get("lora"))  # any other checkpoint holds the whole model
    unread = _FOR_TRAINING + _FOR_EVALUATING * (command == "predict")
    return command != "export" and name not in unread


def _name(checkpoint: Checkpoint, run: str, which: str | None) -> str:
    if user_path(run).samefile(checkpoint.path) or which not in (None, "best", "last"):
        return "the checkpoint"
    return f"the {'best' if checkpoint.step == checkpoint.best_step else 'last'} checkpoint"


def _export_into(folder: Path, trained: Trained, adapter: bool) -> None:
    if trained.config.task.get(GIVEN_AS_OBJECT) and not adapter:
        write_weights(final_weights(trained.checkpoint), folder)
    else:
        task, model = trained.load()
        task.export(model, folder, adapter)
    if not any(folder.glob("*config.json")):  # a Hugging Face folder describes itself
        (folder / "config.yaml").write_text(as_yaml(trained.config.saved()), encoding="utf-8")
