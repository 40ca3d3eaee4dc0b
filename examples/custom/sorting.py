"""A task of your own: sorting lists of digits, which differ in length.

From this folder:  trainer task=custom task.name=sorting.Sorting task.width=64 optim.lr=3e-3
From Python:       python sorting.py
"""

import random
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import trainer

PADDING, LONGEST = 10, 12


class Sorter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(11, width), nn.Embedding(LONGEST, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, digits: Tensor) -> Tensor:
        x = self.digits(digits) + self.places.weight[: digits.shape[1]]
        for block in self.blocks:
            x = block(x, src_key_padding_mask=digits == PADDING)
        return self.head(x)


class Sorting(trainer.Task):
    def __init__(self, width: int = 32, rows: int = 4000) -> None:
        self.width, self.rows = width, rows

    # These three are all that a task needs.

    def build_model(self) -> nn.Module:
        return Sorter(self.width)

    def dataset(self, split: str) -> list[list[int]]:
        draw = random.Random(split)
        count = self.rows if split == "train" else self.rows // 10
        return [draw.choices(range(10), k=draw.randint(2, LONGEST)) for _ in range(count)]

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return self.evaluate(model, batch)[0]

    # Rows differ in length, so they are padded, and the loss is a mean over digits.

    def collate(self, rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, PADDING)

    def weight(self, batch: Tensor) -> float:
        return int((batch != PADDING).sum())

    def lengths(self, split: str) -> list[int]:
        return [len(row) for row in self.dataset(split)]

    # A metric over the whole validation set: the share of lists that come out entirely right.

    def evaluate(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, wanted = model(batch), batch.sort().values
        loss = functional.cross_entropy(logits.mT, wanted, ignore_index=PADDING)
        return loss, {"right": ((logits.argmax(-1) == wanted) | (wanted == PADDING)).all(-1)}

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return {"accuracy": outputs["right"].float().mean().item()}


if __name__ == "__main__":
    summary = trainer.run(["optim.lr=3e-3", "train.epochs=2"], task=Sorting(width=64))
    print(f"{summary.metrics['val/accuracy']:.0%} of the lists are sorted, in {summary.run_dir}")
