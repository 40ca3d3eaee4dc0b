"""Randomness is derived, not carried: each piece of work gets a seed from what it is."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray


def derive(seed: int, *purpose: object) -> int:
    """A seed of its own for one purpose, such as ("load", step, rank)."""
    return xxhash.xxh32_intdigest(repr((seed, *purpose)).encode())


def mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes each number, with the finaliser of SplitMix64 (Steele et al. 2014)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python, NumPy, torch's CPU generator and that of `device`."""
    random.seed(seed)
    np.random.seed(seed)
    # torch.manual_seed would visit every backend, which takes longer than a small model's step.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        seeder = torch.cuda.manual_seed_all if device.type == "cuda" else torch.mps.manual_seed
        seeder(seed)


def generator_states(device: torch.device | None = None) -> tuple[object, ...]:
    """It changes with every draw from a generator that `seed_everything` seeds."""
    _, words, *numpy_rest = np.random.get_state()
    on_device = []
    if device is not None and device.type != "cpu":
        on_device = [torch.get_device_module(device).get_rng_state(device)]
    states = [each.numpy().tobytes() for each in (torch.get_rng_state(), *on_device)]
    return random.getstate(), np.asarray(words).tobytes(), *numpy_rest, *states


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators that `seed_everything` seeds are where they were before."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
