"""`trainer predict`: answers a prompt, or each row of a file, with a run's model."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from trainer.data.write import write_rows
from trainer.errors import ConfigError
from trainer.parallel.device import choose_device
from trainer.runs.choices import choose_after_training
from trainer.runs.trained import TrainedRun
from trainer.task import Sampling
from trainer.training.kernel_flags import kernel_flags
from trainer.training.precision import Precision
from trainer.utils.console import log
from trainer.utils.formatting import visible
from trainer.utils.seeding import derive, seed_everything


def predict(
    run: str,
    which: str | None,
    words: Sequence[str],
    prompt: str | None,
    source: str | None,
    output: str | None,
    sampling: Sampling,
    all_scores: bool = False,
) -> None:
    existing = [Path(each) for each in (source, output) if each and Path(each).exists()]
    if len(existing) == 2 and Path.samefile(*existing):
        raise ConfigError(f"--output {output} is the input. Choose another name.")
    trained = TrainedRun.open("predict", run, which, words)
    device = choose_device(trained.config.device)
    task, model = trained.load()
    if all_scores:
        task._predict_all_scores()
    choose_after_training(trained.config, task, model.to(device), trained.checkpoint.read("run"))
    task._before_reading_input([*trained.changes])
    seed_everything(derive(trained.config.seed, "predict"), device)
    precision = Precision(trained.config.amp, device)
    with torch.no_grad(), kernel_flags(trained.config.deterministic), precision.autocast():
        if source is not None:
            rows = task.predict_file(model, source, sampling)
            count = write_rows(rows, Path(output) if output else None)
            if output:
                log.info("Wrote %s rows to %s.", f"{count:,}", output)
        elif isinstance(answer := task.predict_text(model, prompt or "", sampling), str):
            if sys.stdout.isatty():
                answer = visible(answer)
            encoding = sys.stdout.encoding or "utf-8"
            print(answer.encode(encoding, "backslashreplace").decode(encoding))
        else:
            write_rows([answer], None)
