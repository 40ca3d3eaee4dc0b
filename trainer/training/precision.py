"""Mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema import Amp
from trainer.errors import ConfigError
from trainer.utils.torch_compat import cpu_has_bf16

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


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

    def backward(self, loss: Tensor, scaled: bool = True) -> None:
        (self.scaler.scale(loss) if self.scaler and scaled else loss).backward()

    def unscale(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, and lowers the scale if they overflowed."""
        if self.scaler:
            self.scaler.unscale_(optimizer)
            self.scaler.update()

    def is_searching(self) -> bool:
        """Whether an overflow can still be put down to too large a scale."""
        return self.scaler is not None and self.scaler.get_scale() >= 1


def _fastest(device: torch.device) -> str:
    if device.type != "cuda":
        return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"
    generation = torch.cuda.get_device_capability(device)[0]
    if generation >= 8:
        return "bf16"
    return "fp16" if generation == 7 else "fp32"
