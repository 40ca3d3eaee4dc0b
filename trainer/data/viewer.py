"""Training rows as text, for `trainer show`."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trainer.data.loader import read_rows

MOST_NUMBERS_SHOWN = 12


class ShownRow(NamedTuple):
    source: str
    pieces: list[tuple[str, bool]]  # They make up the text, and each says whether it is trained.
    trained: list[str] | None = None  # Each run of trained tokens, decoded on its own.
    label: Any = None
    role: str | None = None  # It tells apart the sequences of one row.

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)


class RowViewer:
    """Shows any task's rows by their values, and decodes `input_ids` if it has a tokenizer."""

    def __init__(self, dataset: Any, tokenizer: Any = None) -> None:
        self.dataset, self.tokenizer = dataset, tokenizer

    def first(self, count: int) -> Sequence[int]:
        """The training rows that were made of the first `count` rows of the data."""
        return range(min(count, len(self.dataset)))

    def source(self, index: int) -> str:
        """Where a row comes from, told without reading it."""
        return f"row {index + 1}"

    def sequences(self, index: int) -> list[ShownRow]:
        """All that the model reads of a row, of which `show` gives the first."""
        return [self.show(index)]

    def show(self, index: int) -> ShownRow:
        (row,) = read_rows(self.dataset, [index])
        source = self.source(index)
        if isinstance(row, Mapping) and "input_ids" in row and hasattr(self.tokenizer, "decode"):
            return self.decoded(source, row["input_ids"], row.get("labels", row.get("label")))
        label = None
        if isinstance(row, tuple | list) and len(row) > 1 and not isinstance(row[0], int | float):
            *inputs, label = row
            row = inputs[0] if len(inputs) == 1 else inputs
        return ShownRow(source, [(_summary(row), False)], label=_as_label(label))

    def decoded(self, source: str, ids: Any, labels: Any, apart: bool = False) -> ShownRow:
        """With `apart`, the labels are a text of their own that the model writes after reading."""
        ids = np.asarray(ids).tolist()
        if labels is None or np.ndim(labels) != 1 or not (apart or len(labels) == len(ids)):
            return ShownRow(source, [(self._decode(ids), False)], label=_as_label(labels))
        labels = np.asarray(labels).tolist()
        if apart:
            response = self._decode([label for label in labels if label >= 0])
            return ShownRow(source, [(self._decode(ids), False), (response, True)], [response])
        whole, pieces, trained, end, shown = self._decode(ids), [], [], 0, 0
        for is_trained, run in groupby(labels, key=lambda label: label >= 0):
            start, end = end, end + len(list(run))
            # Decoded alone, a run may lose the space before it.
            reached = len(self._decode(ids[:end]))
            pieces.append((whole[shown:reached], is_trained))
            shown = reached
            if is_trained:
                trained.append(self._decode(ids[start:end]))
        return ShownRow(source, pieces, trained)

    def _decode(self, ids: list[int]) -> str:
        if hasattr(self.tokenizer, "clean_up_tokenization_spaces"):  # It would hide real spaces.
            return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return self.tokenizer.decode(ids)


def _as_label(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        number = value.item()
        # In fp32, 4.4 would be shown as 4.400000095367432.
        is_fp32 = str(value.dtype).endswith("float32")
        value = float(str(np.float32(number))) if is_fp32 else number
    return value if isinstance(value, str | int | float | None) else _summary(value)


def _summary(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        first = value.reshape(-1)[: MOST_NUMBERS_SHOWN + 1].tolist()
        kind = str(value.dtype).removeprefix("torch.")
        return f"{kind}{list(value.shape)} {_summary(first)}" if value.ndim else _summary(first[0])
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {_summary(item)}" for key, item in value.items())
    if isinstance(value, tuple | list):
        more = ["..."] if len(value) > MOST_NUMBERS_SHOWN else []
        return f"[{', '.join([*map(_summary, value[:MOST_NUMBERS_SHOWN]), *more])}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
