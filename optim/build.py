"""Builds an optimizer from a plain dict of options."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.arguments import (
    NotNegative,
    check_arguments,
    coerce,
    parameters_of,
    require_arguments,
    takes_any_keyword,
)
from trainer.errors import ConfigError
from trainer.optim.combined import Combined, is_selective, sparse_embeddings, suited_parameters
from trainer.optim.groups import GroupRules, group_parameters, named_groups
from trainer.optim.rprop import follow_schedule
from trainer.registry import OPTIMIZERS, Entry

log = logging.getLogger("trainer")

GROUP_KEYS = tuple(field.name for field in dataclasses.fields(GroupRules))

# Where torch's fused kernels are safe. Fused SGD is not: it leaves half-precision weights
# unchanged, and reads uninitialised momentum after an overflow in the first step.
FUSED_ON: dict[Any, set[str]] = {
    torch.optim.Adam: {"cpu", "cuda", "mps"},
    torch.optim.AdamW: {"cpu", "cuda", "mps"},
    torch.optim.Adagrad: {"cpu"},
}


def build_optimizer(model: nn.Module, opts: Mapping[str, Any]) -> Optimizer:
    """The optimizer that `opts` names, over the trainable parameters of `model`.

    `opts` has a `name`, the constructor's arguments, and optionally `no_decay`, `freeze`,
    `layer_decay` and `groups`. It is not modified.

    >>> model = torch.nn.Linear(4, 2)
    >>> optimizer = build_optimizer(model, {"name": "SGD", "lr": 0.1, "weight_decay": 0.01})
    >>> [(group["name"], group["weight_decay"]) for group in optimizer.param_groups]
    [('default', 0.01), ('no_decay', 0.0)]
    """
    return OptimizerRecipe.read(opts).build(model)


@dataclass(frozen=True)
class OptimizerRecipe:
    """Options that have passed every check which needs no model."""

    entry: Entry
    arguments: dict[str, Any]
    rules: GroupRules
    rest: dict[str, Any]  # AdamW's arguments, for the parameters that Muon or SparseAdam leave

    @classmethod
    def read(cls, opts: Mapping[str, Any], seed: int | None = None) -> "OptimizerRecipe":
        options = dict(opts)
        entry = _resolve(options.pop("name", None), options)
        given_rules = {key: options.pop(key) for key in GROUP_KEYS if key in options}
        rules = GroupRules(**check_arguments(GroupRules, given_rules, "optim"))
        rest = options.pop("rest", None) if is_selective(entry.target) else None
        arguments = _check(entry.target, options, "optim")

        accepted = parameters_of(entry.target, skip=1)
        if seed is not None and "seed" in accepted:
            arguments.setdefault("seed", seed)
        if "relative_step" in accepted and arguments.setdefault("relative_step", False) is False:
            # transformers' Adafactor takes no lr, and so no schedule, until these are off.
            arguments = {"scale_parameter": False, "lr": 1e-3, **arguments}
        if entry.target is torch.optim.SGD and arguments.get("fused"):
            raise ConfigError("Fused SGD skips or corrupts some updates. Remove optim.fused.")

        recipe = cls(entry, arguments, rules, coerce(rest or {}, dict, "optim.rest"))
        recipe.trial()
        return recipe

    def value_of(self, key: str) -> Any:
        """An argument as given, or else the constructor's default."""
        parameter = parameters_of(self.entry.target, skip=1).get(key)
        return self.arguments.get(key, parameter.default if parameter else None)

    def trial(self) -> Optimizer:
        """The optimizer on a stand-in parameter, which lets its constructor judge every value."""
        target, name = self.entry.target, self.entry.name
        takes_decay = "weight_decay" in parameters_of(target) or takes_any_keyword(target)
        if self.rules.no_decay and not takes_decay:
            raise ConfigError(f"{name} has no weight decay. Remove optim.no_decay.")
        if self.rules.layer_decay is not None and self.value_of("lr") is None:
            raise ConfigError("optim.layer_decay needs a rate to scale. Add optim.lr=...")
        if target is torch.optim.LBFGS and (self.rules.groups or self.rules.layer_decay):
            raise ConfigError(
                "LBFGS treats all parameters as one vector, so it cannot have optim.groups or "
                "optim.layer_decay. Remove them, or choose another optimizer."
            )

        def attempt(target: Any, arguments: Mapping[str, Any], section: str) -> Optimizer:
            stand_in = [{"params": [nn.Parameter(torch.zeros(2, 2))]}]
            return _construct(target, stand_in, _check(target, arguments, section), section)

        optimizer = attempt(target, self.arguments, "optim")
        if is_selective(target):
            attempt(torch.optim.AdamW, self._rest_arguments(), "optim.rest")
        # Optimizers do not check what a group's dict holds, so each gets a trial of its own.
        for index, group in enumerate(named_groups(self.rules)):
            attempt(target, {**self.arguments, **group.settings}, f"optim.groups[{index}]")
        return optimizer

    def build(self, model: nn.Module) -> Optimizer:
        target = self.entry.target
        groups = group_parameters(model, self.rules, self.value_of("lr"), self._weight_decay())
        for group in groups:
            settings = {key: value for key, value in group.items() if key not in _MEMBERSHIP}
            group.update(_check(target, settings, "optim.groups"))
        if is_selective(target):
            return self._build_with_rest(model, groups)
        arguments = _fuse_if_safe(target, self.arguments, model)
        optimizer = _construct(target, groups, arguments, "optim")
        if target is torch.optim.Rprop:
            follow_schedule(optimizer)
        return optimizer

    def _weight_decay(self) -> float | None:
        return self.value_of("weight_decay") or self.rest.get("weight_decay")

    def _rest_arguments(self) -> dict[str, Any]:
        shared = {"lr": self.value_of("lr"), "weight_decay": self.value_of("weight_decay") or 0.0}
        return _check(torch.optim.AdamW, {**shared, **self.rest}, "optim.rest")

    def _build_with_rest(self, model: nn.Module, groups: list[dict[str, Any]]) -> Optimizer:
        target, adamw = self.entry.target, torch.optim.AdamW
        suited = suited_parameters(target, model)
        own = [part for group in groups if (part := _subgroup(group, suited, True))]
        others = [part for group in groups if (part := _subgroup(group, suited, False))]
        main = _construct(target, own, self.arguments, "optim")
        if not others:
            return main
        for group in others:
            group["name"] = "rest" if group["name"] == "default" else f"rest.{group['name']}"
        arguments = _fuse_if_safe(adamw, self._rest_arguments(), model)
        return Combined([main, _construct(adamw, others, arguments, "optim.rest")])


_MEMBERSHIP = ("name", "params", "param_names")


def _resolve(name: Any, options: Mapping[str, Any]) -> Entry:
    if not isinstance(name, str):
        raise ConfigError("The optimizer needs a name, such as optim.name=AdamW.")
    if name == "AdamW" and "correct_bias" in options:
        log.info("AdamW with correct_bias resolves to BertAdamW: torch's AdamW has no such option.")
        name = "local:BertAdamW"
    return OPTIMIZERS.resolve(name)


def _check(target: Any, options: Mapping[str, Any], section: str) -> dict[str, Any]:
    checked = check_arguments(
        target, options, section, skip=1, also_known=GROUP_KEYS, complete=False
    )
    for key in ("lr", "weight_decay"):
        if isinstance(checked.get(key), int | float | str):
            checked[key] = coerce(checked[key], NotNegative, f"{section}.{key}")
    return checked


def _construct(
    target: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any], section: str
) -> Optimizer:
    require_arguments(target, arguments, section, skip=1)
    try:
        optimizer = target(groups, **arguments)
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{target.__name__} refuses the settings of {section}: {error}"
        ) from error
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(
            f"optim.name must name a torch.optim.Optimizer; {target.__name__} is not."
        )
    return optimizer


def _fuse_if_safe(target: Any, arguments: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    chosen = any(arguments.get(key) is not None for key in ("fused", "foreach"))
    if chosen or arguments.get("differentiable") or target not in FUSED_ON:
        return arguments
    sparse = sparse_embeddings(model) if target is torch.optim.Adagrad else set()
    safe = not sparse and all(
        p.device.type in FUSED_ON[target] and p.is_floating_point() and p.is_contiguous()
        for p in model.parameters()
        if p.requires_grad
    )
    return {**arguments, "fused": True} if safe else arguments


def _subgroup(
    group: dict[str, Any], chosen: set[nn.Parameter], inside: bool
) -> dict[str, Any] | None:
    """The part of a group that lies inside or outside `chosen`; `None` if that is empty."""
    members = zip(group["param_names"], group["params"], strict=True)
    kept = {name: parameter for name, parameter in members if (parameter in chosen) == inside}
    return {**group, "param_names": list(kept), "params": list(kept.values())} if kept else None
