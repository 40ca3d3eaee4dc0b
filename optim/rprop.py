"""Makes torch's Rprop follow a learning-rate schedule."""

from typing import Any

import torch
from torch.optim import Optimizer


def follow_schedule(optimizer: Optimizer) -> None:
    """Scales each update by the current lr over the first, as a schedule does for any other.

    Rprop reads its lr once, as the first step size. Left alone it would ignore every schedule,
    and under a warm-up it would start from a step size of zero.
    """
    for group in optimizer.param_groups:
        group["first_lr"] = group["lr"]
    scaled: list[tuple[dict[str, Any], float, list[torch.Tensor]]] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group["first_lr"] and group["lr"] != group["first_lr"]:
                scaled.append((group, group["lr"], [p.detach().clone() for p in group["params"]]))
                group["lr"] = group["first_lr"]

    @torch.no_grad()
    def after(*_: Any) -> None:
        while scaled:
            group, group["lr"], old_values = scaled.pop()
            for parameter, old in zip(group["params"], old_values, strict=True):
                parameter.lerp_(old, 1 - group["lr"] / group["first_lr"])

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
