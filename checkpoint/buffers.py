"""Host memory for the copy of a state that is being saved."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

ALIGNMENT = 64  # bytes
LARGEST_SLAB = 1 << 33  # It is in bytes, and only a larger tensor gets a larger one.


def buffers_like(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those for tensors on a GPU are pinned if the system allows, which makes the copy faster."""
    pinned: dict[str, Tensor] = {}
    with suppress(RuntimeError):
        pinned = in_slabs({key: each for key, each in tensors.items() if each.is_cuda}, pin=True)
    return {
        key: pinned[key] if key in pinned else torch.empty(each.shape, dtype=each.dtype)
        for key, each in tensors.items()
    }


def in_slabs(tensors: Mapping[str, Tensor], pin: bool) -> dict[str, Tensor]:
    """Buffers that are packed into a few allocations, each a power of two in size.

    torch rounds a pinned allocation up to such a size, so one for each tensor could lock twice the
    memory. The largest tensors are placed first, and the small ones fill the gaps.
    """
    sizes = {key: -(-each.nbytes // ALIGNMENT) * ALIGNMENT for key, each in tensors.items()}
    unplaced, buffers = sum(sizes.values()), {}
    free: list[Tensor] = []  # This is the unused end of each slab.
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        tensor, size = tensors[key], sizes[key]
        slab = next((number for number, end in enumerate(free) if len(end) >= size), len(free))
        if slab == len(free):
            surely_filled = min(LARGEST_SLAB, 1 << unplaced.bit_length() >> 1)
            length = max(surely_filled, 1 << (size - 1).bit_length())
            free.append(torch.empty(length, dtype=torch.uint8, pin_memory=pin))
        buffers[key] = free[slab][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free[slab], unplaced = free[slab][size:], unplaced - size
    return buffers
