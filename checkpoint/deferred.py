"""Makes deferred tensors of those in files: a checkpoint's, or a pretrained model's.

Only matrices and larger tensors are deferred. Biases and norms take next to no room.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainer.checkpoint.stored import StoredTensor, TensorFile, TensorPiece
from trainer.utils.deferred import deferred, materialised
from trainer.utils.torch_compat import position_in_file


def defer_all(state: Mapping[str, Any]) -> dict[str, Any]:
    """As `read_all`, but the matrices stay in their files until they are used."""
    stored = {each for each in state.values() if isinstance(each, StoredTensor)}
    made = {each: _deferred(each) if len(each.shape) > 1 else each.read() for each in stored}
    return {name: made[v] if isinstance(v, StoredTensor) else v for name, v in state.items()}


def defer_safetensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as checked:  # This refuses a damaged or truncated file.
        keys = checked.keys()
    file = TensorFile(path)
    return defer_all({key: _whole(file.piece(key)) for key in keys})


def defer_zip(path: Path, on_meta: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For a file of `torch.save`, given its tensors as they are loaded onto the meta device."""
    file = TensorFile(path)

    def in_file(tensor: Tensor) -> Tensor:
        count = torch.Size([tensor.untyped_storage().nbytes() // tensor.element_size()])
        storage = _deferred(
            _whole(TensorPiece(file, position_in_file(tensor), count, tensor.dtype, [0]))
        )
        view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view if view.ndim > 1 else materialised(view)

    return {name: in_file(tensor) for name, tensor in on_meta.items()}


def _whole(piece: TensorPiece) -> StoredTensor:
    return StoredTensor(piece.shape, piece.dtype, [piece])


def _deferred(stored: StoredTensor) -> Tensor:
    row = stored.shape[1:]
    width = math.prod(row)

    def read(start: int, stop: int) -> Tensor:
        first, end = start // width, (stop + width - 1) // width
        rows = torch.empty(end - first, *row, dtype=stored.dtype, device="cpu")
        stored.copy_into(rows, [first, *(0 for _ in row)])
        return rows.flatten()[start - first * width : stop - first * width]

    return deferred(torch.empty(stored.shape, dtype=stored.dtype, device="meta"), read)
