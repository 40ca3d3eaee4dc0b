from itertools import pairwise

from torch import nn


class MLP(nn.Sequential):
    """From 64 pixels to 10 digits, through one or two hidden layers of these widths."""

    def __init__(self, first: int, second: int | None = None) -> None:
        widths = [64, first, second] if second else [64, first]
        hidden = [nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
        super().__init__(*hidden, nn.Linear(widths[-1], 10))
