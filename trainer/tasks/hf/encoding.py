"""Calls a tokenizer with a limit on each row's length, and finds out which rows it cut."""

from collections.abc import Sequence
from typing import Any

# Text beyond this is cut off before tokenising, where it would cost time and then be truncated.
CHARACTERS_PER_TOKEN = 200


def clip(text: str, limit: int, from_end: bool = False) -> str:
    most = CHARACTERS_PER_TOKEN * limit
    return text[-most:] if from_end else text[:most]


def encode(tokenizer: Any, limit: int, **texts: list[str]) -> tuple[dict[str, Any], list[bool]]:
    """The tokenizer's columns for these arguments, and which rows it had to truncate."""

    def call(rows: Sequence[int], max_length: int) -> Any:
        given = {name: [clip(each[row], limit) for row in rows] for name, each in texts.items()}
        return tokenizer(
            **given, truncation=True, max_length=max_length, return_attention_mask=False
        )

    count = len(next(iter(texts.values())))
    columns = dict(call(range(count), limit))
    truncated = [False] * count
    full = [row for row, ids in enumerate(columns["input_ids"]) if len(ids) >= limit]
    longer = call(full, limit + 1)["input_ids"] if full else []
    for row, ids in zip(full, longer, strict=True):
        truncated[row] = len(ids) > limit
    return columns, truncated
