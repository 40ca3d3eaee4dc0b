"""Builds the objects that `_target_` nodes describe, with their arguments checked first."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from trainer.arguments import check_arguments, is_target, parameters_of, require_arguments
from trainer.errors import ConfigError
from trainer.registry import import_object

# Values are plain lists and dicts here, so _convert_ has nothing left to do.
_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def builder(node: Any, key: str) -> Callable[[], Any]:
    """Checks a value and every target inside it now, and returns a function that builds it.

    Hydra's `instantiate` would check nothing beforehand, and would wrap the user's own exceptions.
    """
    if is_target(node):
        return _target_builder(node, key)
    if isinstance(node, Mapping):
        values = {name: builder(item, f"{key}.{name}") for name, item in node.items()}
        return lambda: {name: build() for name, build in values.items()}
    if isinstance(node, list):
        items = [builder(item, f"{key}.{index}") for index, item in enumerate(node)]
        return lambda: [build() for build in items]
    return lambda: node


def _target_builder(node: Mapping[str, Any], key: str) -> Callable[[], Any]:
    target = import_object(str(node["_target_"]))
    if not callable(target):
        raise ConfigError(f"{key}._target_ must name a class or a function: {node['_target_']}.")
    given = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    positional, partial = node.get("_args_", []), node.get("_partial_", False)
    if _has_signature(target):
        given = check_arguments(target, given, key, complete=False)
        try:
            if not (positional or partial):
                require_arguments(target, given, key)
        except ConfigError as error:
            as_it_is = f", or {key}._partial_=true for the function itself"
            raise ConfigError(f"{error}{as_it_is * inspect.isfunction(target)}") from None
        given = {name: _as_tensor_if_wanted(target, name, value) for name, value in given.items()}
    build = builder(given, key) if node.get("_recursive_", True) else lambda: given
    build_positional = builder(positional, f"{key}._args_")
    call = functools.partial(functools.partial, target) if partial else target
    return lambda: call(*build_positional(), **build())


def _as_tensor_if_wanted(target: Callable[..., Any], name: str, value: Any) -> Any:
    """A list for an argument such as CrossEntropyLoss's `weight`, which takes only a tensor."""
    parameter = parameters_of(target).get(name)
    wanted = re.findall(r"[\w.]+", str(parameter.annotation)) if parameter else []
    kinds = {word.rpartition(".")[2] for word in wanted} - {"None", "Optional", "class"}
    if isinstance(value, list) and kinds == {"Tensor"}:
        return {"_target_": "torch.Tensor", "_args_": [value]}
    return value


def _has_signature(target: Callable[..., Any]) -> bool:
    try:
        inspect.signature(target)
    except ValueError:  # written in C
        return False
    return True
