"""Chooses the rows that validate when there is no validation file."""

import numpy as np


def held_out(rows: int, fraction: float, seed: int, targets: np.ndarray | None) -> np.ndarray:
    """A mask of about `fraction` of the rows, with each class or range of values in proportion.

    Integer targets are classes, and each of them keeps a row to train on.
    """
    random = np.random.default_rng(seed)
    order = random.permutation(rows)
    if targets is not None:
        order = order[np.argsort(targets[order], kind="stable")]
    # Evenly spaced picks from rows sorted by target give each target its share, to within one.
    count = min(max(round(rows * fraction), 1), rows - 1)
    picks = (np.arange(count) * rows + random.integers(rows)) // max(count, 1)
    mask = np.zeros(rows, bool)
    mask[order[picks]] = True
    if targets is not None and targets.dtype.kind == "i":
        for lost in np.setdiff1d(targets[mask], targets[~mask]):
            mask[np.argmax(targets == lost)] = False
    return mask
