"""The base of the classes that score a pretrained model's batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from trainer.utils.batches import count_rows

Batch = dict[str, Tensor]


class Loss(ABC):
    """A loss with its metrics. The members mean what those of `Task` do."""

    metric_names: Sequence[str] = ()

    @abstractmethod
    def __call__(self, model: Any, batch: Batch) -> Tensor: ...

    def weight(self, batch: Batch) -> float:
        return count_rows(batch)

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return {}

    def describe(self) -> dict[str, str]:
        return {}
