"""Reads a model's weights from a run, importing nothing that the run names."""

from pathlib import Path

from torch import Tensor

from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.locate import find_weights
from trainer.errors import CheckpointError


def load_weights(
    run: str | Path, checkpoint: str | int = "last", ema: bool = False
) -> dict[str, Tensor]:
    """The saved `state_dict`: unsharded, on the CPU, with the bare model's keys.

    `run` is a run folder or one checkpoint folder, and `checkpoint` is "last", "best" or a step.
    `ema` asks for the averaged weights. A LoRA run holds only the tensors that it trained.
    """
    return read_weights(find_weights(run, checkpoint), ema)


def read_weights(checkpoint: Checkpoint, ema: bool) -> dict[str, Tensor]:
    if "model" not in checkpoint.parts:
        raise CheckpointError(
            f"{checkpoint.path} has no part named model, only {checkpoint.parts}."
        )
    weights = dict(checkpoint.read("model"))
    if ema:
        if "ema" not in checkpoint.parts:
            raise CheckpointError(
                f"{checkpoint.path} has no averaged weights: train.ema was not set."
            )
        for name, average in checkpoint.read("ema").items():
            weights[name].copy_(average)  # In place, it reaches every name of a tied weight.
    return weights


def final_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The weights that evaluation saw: the averaged ones if the run kept an average."""
    return read_weights(checkpoint, ema="ema" in checkpoint.parts)
