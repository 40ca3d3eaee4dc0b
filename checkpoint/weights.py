"""Reads a model's weights from a run, importing nothing that the run names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.locate import find_weights
from trainer.checkpoint.stored import StoredTensor, read_all
from trainer.errors import CheckpointError


def load_weights(
    run: str | Path, checkpoint: str | int = "last", ema: bool = False
) -> dict[str, Tensor]:
    """The saved `state_dict`: unsharded, on the CPU, with the bare model's keys.

    `run` is a run folder or one checkpoint folder, and `checkpoint` is "last", "best" or a step.
    `ema` asks for the averaged weights. A LoRA run holds only the tensors that it trained.
    """
    return read_all(_stored_weights(find_weights(run, checkpoint), ema))


def final_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """The weights that evaluation saw, unread: the averaged ones if the run kept an average."""
    return _stored_weights(checkpoint, ema="ema" in checkpoint.parts)


def _stored_weights(checkpoint: Checkpoint, ema: bool) -> dict[str, Any]:
    if "model" not in checkpoint.parts:
        raise CheckpointError(
            f"{checkpoint.path} has no part named model, only {checkpoint.parts}."
        )
    weights = checkpoint.stored("model")
    if not ema:
        return weights
    if "ema" not in checkpoint.parts:
        raise CheckpointError(f"{checkpoint.path} has no averaged weights: train.ema was not set.")
    # An average goes by one name, but replaces a tied weight under all of its names.
    averages = {}
    for name, average in checkpoint.stored("ema").items():
        if isinstance(average, StoredTensor):
            average = replace(average, dtype=weights[name].dtype)
        averages[id(weights[name])] = average
    return {name: averages.get(id(weight), weight) for name, weight in weights.items()}
