"""Keeps what a model learns without gradients, such as running statistics, alike everywhere."""

import torch
from torch import nn

from trainer.utils.torch_compat import broadcast_from_rank_0


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Has BatchNorm take its statistics over all ranks. torch can do that only on GPUs."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


class SavedBuffers:
    """The buffers in a model's `state_dict`, of which a checkpoint has rank 0's."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in saved]
        # By name, since a forward pass may replace a buffer with a new tensor.
        self._places = [(model.get_submodule(owner), name) for owner, _, name in paths]

    def take_from_main(self) -> None:
        if buffers := [getattr(owner, name) for owner, name in self._places]:
            with torch.no_grad():
                broadcast_from_rank_0(buffers)
