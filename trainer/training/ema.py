"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.utils.torch_compat import foreach_lerp_


class WeightAverage:
    """average ← decay · average + (1 − decay) · weight, starting at the first update's weights."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self._weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._averages: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        if self._averages:
            averages = list(self._averages.values())
            weights = [self._weights[name].to(a.dtype) for name, a in self._averages.items()]
            foreach_lerp_(averages, weights, 1 - self.decay)
        if len(self._averages) < len(self._weights):
            for name in self._weights.keys() - self._averages.keys():
                # In half precision, small changes to the average would be rounded away.
                weight = self._weights[name]
                dtype = torch.promote_types(weight.dtype, torch.float32)
                self._averages[name] = weight.detach().to(dtype, copy=True)
            self._averages = {name: self._averages[name] for name in self._weights}

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        trained = {name: self._weights[name].detach().clone() for name in self._averages}
        self._copy_in(self._averages)
        try:
            yield
        finally:
            self._copy_in(trained)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        known = {name: weight for name, weight in self._weights.items() if name in state}
        self._averages = {name: state[name].to(weight.device) for name, weight in known.items()}

    @torch.no_grad()
    def _copy_in(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._weights[name].copy_(value)
