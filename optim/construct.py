"""Calls an optimizer's constructor, for a model or for a trial, and explains its refusals."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.errors import ConfigError
from trainer.optim.base import MEMBER_KEYS
from trainer.optim.combined import sparse_embeddings
from trainer.utils.torch_compat import is_sharded
from trainer.utils.validation import require_arguments

# torch's fused kernels are safe on these devices. Fused SGD is not: it leaves half-precision
# weights unchanged, and reads uninitialised momentum after an overflow in the first step.
FUSED_ON: dict[Any, set[str]] = {
    torch.optim.Adam: {"cpu", "cuda", "mps"},
    torch.optim.AdamW: {"cpu", "cuda", "mps"},
    torch.optim.Adagrad: {"cpu"},
}


def for_model(
    model: nn.Module,
    target: Any,
    groups: list[dict[str, Any]],
    arguments: dict[str, Any],
    section: str,
) -> Optimizer:
    """The optimizer for this model: fused where that is safe, refused where it cannot work."""
    sparse = sparse_embeddings(model)
    for group in groups:
        if not sparse.isdisjoint(group["params"]):
            stand_in = on_stand_in(target, arguments | settings_of(group), section)
            error = _error_in_step(stand_in, sparse=True)
            if error and "sparse" in str(error).lower():
                raise ConfigError(
                    f"{target.__name__} with these settings cannot take the sparse gradients of "
                    "this model's embedding. Build it with sparse=False, or use optim=sparseadam."
                )
    optimizer = _construct(target, groups, _fuse_if_safe(target, arguments, model), section)
    if target is torch.optim.Rprop:
        _make_rprop_follow_schedule(optimizer)
    return optimizer


def on_stand_in(target: Any, arguments: Mapping[str, Any], section: str) -> Optimizer:
    """The optimizer over one small matrix, which needs no model."""
    return _construct(target, [{"params": [nn.Parameter(torch.zeros(2, 2))]}], arguments, section)


def try_step(target: Any, arguments: Mapping[str, Any], section: str) -> None:
    sparse = target is torch.optim.SparseAdam
    if error := _error_in_step(on_stand_in(target, arguments, section), sparse):
        raise _refusal(target, section, error)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in group.items() if k not in MEMBER_KEYS}


def not_an_optimizer(target: Any) -> ConfigError:
    return ConfigError(f"optim.name must name a torch.optim.Optimizer; {target.__name__} is not.")


def _construct(
    target: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any], section: str
) -> Optimizer:
    require_arguments(target, arguments, section, skip=1)
    try:
        optimizer = target(groups, **arguments)
    except (ValueError, RuntimeError) as error:
        raise _refusal(target, section, error) from error
    if not isinstance(optimizer, Optimizer):
        raise not_an_optimizer(target)
    return optimizer


def _error_in_step(stand_in: Optimizer, sparse: bool) -> Exception | None:
    gradient = torch.ones(2, 2)
    stand_in.param_groups[0]["params"][0].grad = gradient.to_sparse(1) if sparse else gradient
    try:
        stand_in.step(lambda: 0.0)
    except (ValueError, RuntimeError, IndexError) as error:
        return error
    return None


def _refusal(target: Any, section: str, error: Exception) -> ConfigError:
    return ConfigError(f"{target.__name__} refuses the settings of {section}: {error}")


def _fuse_if_safe(target: Any, arguments: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    chosen = any(arguments.get(key) is not None for key in ("fused", "foreach"))
    if chosen or arguments.get("differentiable") or target not in FUSED_ON:
        return arguments
    sharded = any(map(is_sharded, model.parameters()))
    if target is torch.optim.Adagrad and (sharded or sparse_embeddings(model)):
        return arguments
    safe = all(
        p.device.type in FUSED_ON[target] and p.is_floating_point() and p.is_contiguous()
        for p in model.parameters()
        if p.requires_grad
    )
    return {**arguments, "fused": True} if safe else arguments


def _make_rprop_follow_schedule(optimizer: Optimizer) -> None:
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
