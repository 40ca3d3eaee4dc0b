"""A language model's loss, with logits only for the positions that have a label.

The vocabulary projection is often the largest layer, and padding and prompts need none of it.
Only its input is thinned out, so whatever a model does to its logits afterwards still happens.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100

_wanted = threading.local()  # DataParallel runs its replicas in threads


def _keep_wanted(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    positions = getattr(_wanted, "positions", None)
    if positions is None:
        return None
    return (inputs[0].flatten(0, 1).index_select(0, positions)[None], *inputs[1:])


def loss_at(model: Any, inputs: dict[str, Tensor], positions: Tensor, targets: Tensor) -> Tensor:
    """The mean loss at these flat positions, for a model that `allow_loss_at` accepted."""
    _wanted.positions = positions
    try:
        logits = model(**inputs, use_cache=False).logits
    finally:
        _wanted.positions = None
    return nn.functional.cross_entropy(logits.squeeze(0).float(), targets)


def allow_loss_at(model: Any, ours: Callable[[], Tensor], expected: Tensor) -> bool:
    """Prepares a model for `loss_at`, unless a trial of it differs from the expected loss."""
    projection = model.get_output_embeddings()
    if projection is None:
        return False
    hook = projection.register_forward_pre_hook(_keep_wanted)
    try:
        if same(ours(), expected):
            return True
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        pass  # the model does something else with its logits' shape, or cannot shift its labels
    hook.remove()
    return False


def same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.float(), other.float(), rtol=1e-5, atol=1e-6)
