"""An environment variable is text. Where a setting wants a number, ${oc.env:LR} gives one."""

import inspect
import re
import typing
from collections.abc import Mapping
from typing import Any

from trainer.config.overrides import Override
from trainer.config.references import KeyPath, as_written
from trainer.config.roles import Role, TaskDeclaration
from trainer.config.schema import annotation_at
from trainer.errors import ConfigError
from trainer.registry import TASKS
from trainer.utils.instantiate import import_object
from trainer.utils.validation import annotation_of, coerce, is_target, parameters_of

_NOT_TEXT = re.compile(r"[+-]?\.?\d[\d_.]*(e[+-]?\d+)?|true|false|null", re.IGNORECASE)


def read_numbers(resolved: dict[str, Any], written: dict[str, Any], task: TaskDeclaration) -> None:
    """Reads each such variable as the command line would, unless its setting takes text."""
    names = {f"task.{name}" for name in task.having(Role.NAME | Role.PATH)}

    def visit(node: Any, path: KeyPath, expected: Any) -> None:
        for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
            place = (*path, str(key))
            if task.outside_mix(".".join(place)) in names:
                continue
            if isinstance(value, dict | list):
                visit(value, place, lambda key=key: _expected(node, path, key, expected))
            elif (
                isinstance(value, str)
                and _NOT_TEXT.fullmatch(value.strip())
                and re.fullmatch(r"\$\{.*\}", source := str(as_written(written, place)))
                and "oc.env:" in source
                and not _takes_text(value, _expected(node, path, key, expected))
            ):
                node[key] = Override("", str(key), value.strip()).value()

    if "oc.env:" in repr(written):
        visit(resolved, (), lambda: Any)


def _expected(node: Any, path: KeyPath, key: Any, of_node: Any) -> Any:
    """The type of one of a node's values. It may import a class, so it is asked only at need."""
    if (own := annotation_at(".".join((*path, str(key))))) is not None:
        return own
    if is_target(node) or path == ("task",):
        return _of_argument(node, key)
    return _of_items(of_node())


def _of_argument(node: Mapping[str, Any], name: str) -> Any:
    try:
        target = (
            import_object(node["_target_"])
            if is_target(node)
            else TASKS.resolve(node["name"]).target
        )
        for owner in inspect.getmro(target)[:-1] if inspect.isclass(target) else [target]:
            if parameter := parameters_of(owner).get(name):
                is_text = isinstance(parameter.default, str)
                is_bare = parameter.annotation is parameter.empty
                return str if is_text and is_bare else annotation_of(owner, parameter)
    except Exception:  # A wrong name or a broken module is reported when the object is built.
        return Any
    return Any


def _of_items(container: Any) -> Any:
    """As in list[str], dict[str, str] or `list[str] | None`."""
    inner = typing.get_args(container)
    if typing.get_origin(container) is typing.Annotated:
        return _of_items(inner[0])
    if inspect.isclass(typing.get_origin(container)) and type(None) not in inner:
        return [each for each in inner if each is not ...][-1] if inner else Any
    return next((found for each in inner if (found := _of_items(each)) is not Any), Any)


def _takes_text(text: str, expected: Any) -> bool:
    try:
        coerce(text, expected, "")
    except ConfigError:
        return False
    return expected is not Any
