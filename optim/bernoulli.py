"""Random masks that depend on a key alone, and so agree on every process and device.

torch's generators give other numbers on other devices, and on the CPU `bernoulli_` costs many
optimizer steps. This uses tabulation hashing instead: the key picks a window in each of two fixed
tables of random bits, and their XOR is the draws. Draws within a window are independent, and there
are 2⁴⁰ pairs of windows.
"""

import math
from functools import cache

import numpy as np
import torch
import xxhash
from torch import Tensor

WINDOW = 2**18
OFFSETS = 2**20
LEVELS = 2**16


def thinned(values: Tensor, p: float, key: str, start: int = 0) -> Tensor:
    """values · Bernoulli(p) / p, by the key's mask from `start` on, a multiple of WINDOW."""
    left, right = _tables(values.device)
    mask = left.new_empty(values.numel())
    for index, draws in enumerate(mask.split(WINDOW), start // WINDOW):
        bits = xxhash.xxh3_128_intdigest(f"{key}/{index}".encode())
        a, b, dither = bits % OFFSETS, (bits >> 32) % OFFSETS, (bits >> 96) / 2**32
        # Rounding at random keeps the probability at p although a draw has only 16 bits.
        kept_levels = math.floor(p * LEVELS + dither)
        if kept_levels >= LEVELS:
            draws.fill_(1)
        else:
            torch.bitwise_xor(left[a : a + draws.numel()], right[b : b + draws.numel()], out=draws)
            draws.lt_(kept_levels - LEVELS // 2)
    result = torch.empty_like(values).copy_(mask.view(values.shape))
    return torch.addcmul(values.new_zeros(()), result, values, value=1 / p, out=result)


@cache
def _tables(device: torch.device) -> tuple[Tensor, ...]:
    # NumPy promises the same raw stream in every release, which a resumed run relies on.
    words = np.random.PCG64(0).random_raw(2 * (OFFSETS + WINDOW) // 4)
    return torch.from_numpy(words.view(np.int16)).to(device).chunk(2)
