"""A plain model and data set. Nothing here knows about the trainer.

From this folder:  trainer --config-dir conf experiment=digits
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def digits() -> TensorDataset:
    """The 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""
    images, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))


class Classifier(nn.Sequential):
    def __init__(self, width: int = 64, dropout: float = 0.1) -> None:
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10))
