import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


def load(noise: float = 0.0) -> TensorDataset:
    """The 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""
    images, labels = load_digits(return_X_y=True)
    pixels = torch.tensor(images, dtype=torch.float32) / 16
    return TensorDataset(pixels + noise * torch.randn_like(pixels), torch.tensor(labels))
