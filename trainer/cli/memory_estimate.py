"""How much memory a run's tensors take, apart from activations."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.training.state import Training
from trainer.utils.deferred import DeferredTensor, materialised
from trainer.utils.torch_compat import tree_map_only


def measure_memory(training: Training) -> dict[str, int | None]:
    """Bytes by kind, over all ranks of a sharded run. This spoils the optimizer's state."""
    trained = list(training.optimizer_state.parameters.values())
    average = sum(each.numel() * max(4, each.element_size()) for each in trained)
    return {
        "weights": _size([*training.model.parameters(), *training.model.buffers()]),
        "gradients": _size(trained),
        "optimizer": _optimizer_state(training),
        "ema": average if training.ema else 0,
    }


def in_units(size: float, unit: str = "B") -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if size < 999.5:
            return f"{size:.3g} {prefix}{unit}"
        size /= 1000
    return f"{size:.3g} P{unit}"


def _optimizer_state(training: Training) -> int | None:
    """Steps one parameter of each shape, which tells the state's size without allocating it all."""
    optimizer, state = training.optimizer, training.optimizer_state
    name_of = {parameter: name for name, parameter in state.parameters.items()}
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    for n, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            alike[n, parameter.shape, parameter.dtype].append(parameter)
    for first, *_ in alike.values():
        if isinstance(first, DeferredTensor):  # A fused step needs real memory.
            torch.utils.swap_tensors(first, nn.Parameter(materialised(first).clone()))
        if first in optimizer.state:
            optimizer.state[first] = tree_map_only(Tensor, materialised, optimizer.state[first])
        first.grad = torch.ones_like(first)
    try:
        optimizer.step()
    except Exception:  # It needs a closure, sparse gradients or a pass over the data.
        return None
    kept = state.state_dict()["state"]
    return sum(
        len(same) * _size(kept.get(name_of[same[0]], {}).values()) for same in alike.values()
    )


def _size(values: Iterable[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in values if isinstance(each, Tensor))
