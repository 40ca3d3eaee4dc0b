"""Tensors that are still in their safetensors files, and are read a few rows at a time.

The files are read, and not mapped as the safetensors library would: every page of a mapping that
has been touched counts as the process's memory, which makes a second copy of the weights.
"""

import json
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.errors import DamagedCheckpoint

BYTES_PER_READ = 1 << 22
# These are the types that safetensors writes, by their names in a file's header.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "BOOL": "bool", "F4": "float4_e2m1fn_x2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}


class TensorFile:
    """An open safetensors file. It stays readable when its folder is renamed or removed."""

    def __init__(self, path: Path) -> None:
        self.path, self.opened = path, path.open("rb")
        self._lock = threading.Lock()
        weakref.finalize(self, self.opened.close)

    @cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        """Its entries, and the place in the file that their offsets count from."""
        with self._lock:
            self.opened.seek(0)
            size = int.from_bytes(self.opened.read(8), "little")
            return json.loads(self.opened.read(size)), 8 + size

    @cached_property
    def shard_offsets(self) -> dict[str, list[int]]:
        """For a file of shards, where each starts in its whole tensor."""
        return dict(json.loads(self._header[0]["__metadata__"]["offsets"]))

    def piece(self, key: str, offsets: Sequence[int] | None = None) -> "TensorPiece":
        entries, origin = self._header
        entry = entries[key]
        shape, dtype = list(entry["shape"]), getattr(torch, _DTYPES[entry["dtype"]])
        if entry["dtype"] == "F4":  # The header counts values, and torch counts pairs of them.
            shape[-1] //= 2
        start = origin + entry["data_offsets"][0]
        return TensorPiece(self, start, torch.Size(shape), dtype, offsets or [0] * len(shape))

    def read_into(self, target: Tensor, start: int) -> None:
        with self._lock:
            self.opened.seek(start)
            count = self.opened.readinto(target.view(-1).view(torch.uint8).numpy().data)
        if count != target.nbytes:
            raise DamagedCheckpoint(self.path.parent, f"{self.path.name} was cut short while open")


@dataclass(frozen=True)
class TensorPiece:
    """A tensor of one file, which is a whole tensor or one rank's shard of it."""

    file: TensorFile
    start: int  # It is in bytes.
    shape: torch.Size
    dtype: torch.dtype
    offsets: Sequence[int]

    def overlap(self, target: Tensor, offsets: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of `target`, which is a part of the whole at `offsets`, with their saved values."""
        if not self.shape:
            self.file.read_into(
                value := torch.empty((), dtype=self.dtype, device="cpu"), self.start
            )
            yield target, value
            return
        sides = zip(self.offsets, self.shape, offsets, target.shape, strict=True)
        shared = [range(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]
        if not all(shared):
            return
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = max(1, BYTES_PER_READ // row_bytes)
        for first in shared[0][::step]:
            rows = range(first, min(first + step, shared[0].stop))
            values = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu")
            self.file.read_into(values, self.start + (first - self.offsets[0]) * row_bytes)
            region = [rows, *shared[1:]]
            yield (
                target[_slices(region, offsets)],
                values[_slices(region, [first, *self.offsets[1:]])],
            )


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """The names of a tied tensor share one of these."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: Sequence[TensorPiece]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def read(self) -> Tensor:
        """The whole tensor, on the CPU."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(whole)
        return whole

    def copy_into(self, target: Tensor, offsets: Sequence[int] | None = None) -> None:
        """Fills `target`, which is the whole tensor or else the part of it at `offsets`."""
        for view, values in self.beside(target, offsets):
            view.copy_(values)

    def beside(
        self, target: Tensor, offsets: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of `target` in turn, with the values that are saved for it."""
        for piece in self.pieces:
            for view, values in piece.overlap(target.detach(), offsets or [0] * target.ndim):
                yield view, values.to(self.dtype)


def read_all(state: dict[str, Any]) -> dict[str, Any]:
    """The same entries with their tensors in memory, where tied ones are still one tensor."""
    stored = {each for each in state.values() if isinstance(each, StoredTensor)}
    read = {each: each.read() for each in stored}
    return {name: read[v] if isinstance(v, StoredTensor) else v for name, v in state.items()}


def _slices(region: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    pairs = zip(region, origin, strict=True)
    return tuple(slice(side.start - start, side.stop - start) for side, start in pairs)
