"""Identifies a data set by its content, for tasks that do not do so themselves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from trainer.data.lengths import MOST_ROWS_STORED
from trainer.data.loader import read_rows
from trainer.utils.console import log
from trainer.utils.seeding import seed_everything

SAMPLED_ROWS = 256
ROWS_READ_TWICE = 8
LONGEST_LIST_READ_WHOLE = 100_000


def fingerprint_of(dataset: Any, what: str, computed_order: bool = False) -> str:
    """A checksum of everything that is in memory anyway, or else of rows spread over the set.

    A run with the computed order never reads all of a very large set, which may be memory-mapped.
    """
    if computed_order and len(dataset) > MOST_ROWS_STORED:
        return _checksum_of_sample(dataset, what)
    if isinstance(dataset, Subset):
        whole = fingerprint_of(dataset.dataset, what, computed_order)
        return _checksum([whole, np.asarray(dataset.indices)])
    if type(dataset) is TensorDataset:
        return _checksum(dataset.tensors)
    short_list = isinstance(dataset, list | tuple) and len(dataset) <= LONGEST_LIST_READ_WHOLE
    if short_list or isinstance(dataset, Tensor | np.ndarray):
        return _checksum(dataset)
    return _checksum_of_sample(dataset, what)


def _checksum_of_sample(dataset: Any, what: str) -> str:
    def sample(count: int) -> str:
        seed_everything(0)  # Random augmentation must give the same rows each time.
        indices = np.unique(np.linspace(0, len(dataset) - 1, count).astype(int)).tolist()
        return _checksum([len(dataset), *(_checksum(read_rows(dataset, [i])) for i in indices)])

    if sample(ROWS_READ_TWICE) != sample(ROWS_READ_TWICE):
        log.warning(
            "The %s gives other rows each time under the same seed, so a resume will not be exact. "
            "Draw from torch's, NumPy's or random's global generator, and keep no state.",
            what,
        )
        return _checksum(len(dataset))
    return sample(SAMPLED_ROWS)


def start_alike(first: Any, second: Any) -> bool:
    indices = list(range(min(len(first), len(second), ROWS_READ_TWICE)))
    return _checksum(read_rows(first, indices)) == _checksum(read_rows(second, indices))


def _checksum(value: Any) -> str:
    digest = xxhash.xxh3_128()
    _add(digest, value)
    return digest.hexdigest()


def _add(digest: Any, value: Any, objects: int = 2) -> None:
    """`objects` is how many levels of arbitrary objects are looked into."""
    if isinstance(value, Tensor):
        flat = value.detach().to_dense().cpu().reshape(-1).contiguous()
        digest.update(repr(tuple(value.shape)).encode())
        digest.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
        digest.update(repr(value.shape).encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
    elif isinstance(value, str | bytes | int | float | None):
        digest.update(ascii(value).encode() + b",")
    elif isinstance(value, Mapping):
        _add(digest, list(value.items()), objects)
    elif isinstance(value, list | tuple | np.ndarray):
        for item in value:
            _add(digest, item, objects)
    elif dataclasses.is_dataclass(value):
        _add(digest, [getattr(value, field.name) for field in dataclasses.fields(value)], objects)
    elif hasattr(value, "__array_interface__"):  # An image has one, for example.
        _add(digest, np.asarray(value))
    else:
        fields = getattr(value, "__dict__", {}) if objects > 0 else {}
        _add(digest, [type(value).__name__, fields], objects - 1)
