"""Random masks that depend on a key alone, and so agree on every process and device.

torch's generators give other numbers on other devices, and on the CPU `bernoulli_` costs many
times an optimizer step. Here element i's draw is 16 bits of output i // 4 of SplitMix64 (Steele
et al. 2014), which can be computed for any i directly and with integer operations only.
"""

import math

import torch
import xxhash
from torch import Tensor

DRAWS_PER_WORD = 4
LEVELS = 2**16

GAMMA = 0x9E3779B97F4A7C15
MIXING_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))


def bernoulli_mask(key: str, p: float, like: Tensor, start: int = 0) -> Tensor:
    """Elements `start` onwards of the key's endless mask: 1 with probability p, else 0.

    The result has the shape, dtype and device of `like`.
    """
    dither, state = divmod(xxhash.xxh3_128_intdigest(key.encode()), 2**64)
    # Rounding at random keeps the probability exact although a draw has only 16 bits.
    kept_levels = math.floor(p * LEVELS + dither / 2**64)
    mask = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    if kept_levels >= LEVELS:
        return mask.fill_(1)
    first, skip = divmod(start, DRAWS_PER_WORD)
    count = math.ceil((skip + like.numel()) / DRAWS_PER_WORD)
    draws = splitmix64(state, first, count, like.device).view(torch.int16)
    draws = draws[skip : skip + like.numel()].view(like.shape)
    return torch.lt(draws, kept_levels - LEVELS // 2, out=mask)


def splitmix64(state: int, first: int, count: int, device: torch.device) -> Tensor:
    """`count` outputs from the `first` on, counted from 0, as int64."""
    words = torch.arange(first + 1, first + 1 + count, device=device)
    words.mul_(_signed(GAMMA)).add_(_signed(state))
    for shift, multiplier in MIXING_ROUNDS:
        # torch's shift copies the sign bit in; the generator wants zeros there.
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier:
            words *= _signed(multiplier)
    return words


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word
