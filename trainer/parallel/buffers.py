"""Keeps what a model learns without gradients, such as running statistics, alike everywhere."""

import torch
import torch.distributed as dist
from torch import nn

BYTES_PER_MESSAGE = 250 << 20


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Has BatchNorm take its statistics over all processes. torch can do that only on GPUs."""
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)


class SavedBuffers:
    """The buffers in a model's `state_dict`, of which a checkpoint has the main process's."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict().keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in saved]
        # By name, since a forward pass may replace a buffer with a new tensor.
        self._places = [(model.get_submodule(owner), name) for owner, _, name in paths]

    def take_from_main(self) -> None:
        if buffers := [getattr(owner, name) for owner, name in self._places]:
            everyone = dist.distributed_c10d._get_default_group()
            with torch.no_grad():
                dist._broadcast_coalesced(everyone, buffers, BYTES_PER_MESSAGE, 0)
