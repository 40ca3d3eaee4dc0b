"""The device, and mixed precision on it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema import Amp
from trainer.errors import ConfigError

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, local_rank: int | None = None) -> torch.device:
    """`local_rank` is this process's place on its machine, if it is one of several."""
    if name == "auto":
        mps = torch.backends.mps.is_available() and local_rank is None
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    device = torch.device(name)
    if device.type == "mps" and not (torch.backends.mps.is_available() and local_rank is None):
        raise ConfigError("device=mps needs an Apple GPU and one process. Use device=cpu.")
    if device.type != "cuda":
        return device
    if local_rank is not None and device.index is not None:
        raise ConfigError(f"device={name} would put every process on one GPU. Use device=cuda.")
    index, count = device.index or local_rank or 0, torch.cuda.device_count()
    if index >= count:
        raise ConfigError(
            f"This run needs GPU number {index}, and torch {torch.__version__} sees {count} GPUs. "
            "Use device=cpu or fewer processes, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class Precision:
    """Autocast for the forward pass, and for fp16 the scaling of the loss."""

    def __init__(self, amp: Amp, device: torch.device) -> None:
        self.name = _fastest(device) if amp.name == "auto" else amp.name
        if self.name == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise ConfigError("This GPU has no bf16. Use amp=fp16 or amp=auto.")
        self._device, self._dtype = device, _DTYPES[self.name]
        self.scaler = None
        if self.name == "fp16":
            self.scaler = torch.GradScaler(
                device.type, init_scale=amp.init_scale, growth_interval=amp.growth_interval
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self._dtype) if self._dtype else nullcontext()

    def backward(self, loss: Tensor) -> None:
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def unscale(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, and lowers the scale if they overflowed."""
        if self.scaler:
            self.scaler.unscale_(optimizer)
            self.scaler.update()

    def is_searching(self) -> bool:
        """Whether an overflow can still be put down to too large a scale."""
        return self.scaler is not None and self.scaler.get_scale() >= 1


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"
