"""Mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema import Amp
from trainer.errors import ConfigError
from trainer.training.kernel_flags import tf32_products
from trainer.utils.console import log
from trainer.utils.torch_compat import cpu_has_bf16

_DTYPES = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """Autocast for the forward pass, and for fp16 the scaling of the loss.

    TF32 is on only during the passes, so that the trials compare their results in true fp32.
    """

    def __init__(self, amp: Amp, device: torch.device) -> None:
        self.name = _fastest(device.type) if amp.name == "auto" else amp.name
        self._device, self.dtype = device, _DTYPES[self.name]
        self._products = tf32_products if self.name == "tf32" else nullcontext
        self.scaler = None
        if self.name == "fp16":
            self.scaler = torch.GradScaler(
                device.type, init_scale=amp.init_scale, growth_interval=amp.growth_interval
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self.dtype) if self.dtype else self._products()

    def backward(self, loss: Tensor, scaled: bool = True) -> None:
        with self._products():
            (self.scaler.scale(loss) if self.scaler and scaled else loss).backward()

    def unscale(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, and lowers the scale if they overflowed."""
        if self.scaler:
            self.scaler.unscale_(optimizer)
            self.scaler.update()

    def is_searching(self) -> bool:
        """Whether an overflow can still be put down to too large a scale."""
        return self.scaler is not None and self.scaler.get_scale() >= 1


def check_precision(amp: Amp, device_type: str, is_inherited: bool) -> None:
    """Refuses what the device lacks. A saved run that has come to such a device gets a warning."""
    if amp.name == "tf32" and not (device_type == "cuda" and torch.cuda.is_tf32_supported()):
        fault = "amp=tf32 has no effect here: it needs a CUDA GPU of the Ampere generation or later"
        advice = "Use amp=fp32."
    elif amp.name == "bf16" and device_type == "cuda" and _fastest(device_type) != "bf16":
        fault = "This GPU has no bf16, and emulating it is slower than fp32"
        advice = "Use amp=fp16 or amp=auto."
    else:
        return
    if not is_inherited:
        raise ConfigError(f"{fault}. {advice}")
    log.warning("%s. %s", fault, advice)


def gain_from_half_precision(name: str, device_type: str) -> str | None:
    """What a run in fp32 leaves unused on a GPU."""
    if name != "fp32" or device_type != "cuda" or (half := _fastest(device_type)) == "fp32":
        return None
    return f"amp={half} would use this GPU's tensor cores, and about halve the activations' memory"


def _fastest(device_type: str) -> str:
    if device_type != "cuda":
        return "bf16" if device_type == "cpu" and cpu_has_bf16() else "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp16" if torch.cuda.get_device_capability()[0] == 7 else "fp32"
