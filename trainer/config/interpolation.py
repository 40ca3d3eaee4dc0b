"""Resolves ${...} and makes paths absolute, so that the saved config stands on its own."""

import datetime
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.config.roles import OlderRuns, Role, TaskDeclaration
from trainer.config.schema import Config, as_list, flatten, keys_with, marked_with
from trainer.errors import ConfigError
from trainer.utils.instantiate import import_modules
from trainer.utils.validation import coerce

_REFERENCE = re.compile(r"(?<!\\)\$\{(\.*)([^\s.:${}\[]+)[.}\[]")


def resolve(values: dict[str, Any], task: TaskDeclaration) -> dict[str, Any]:
    register_resolvers(task)
    section = values.get("task")
    if isinstance(section, dict) and section.get("train") == "???" and task.sources_in(section):
        values = values | {"task": section | {"train": None}}
    with _explaining():
        config = OmegaConf.create(values)
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)

    # A key of the user's own takes effect if another key refers to it.
    for key in resolved.keys() - {field.name for field in fields(Config)}:
        if _is_referred_to(key, values):
            del resolved[key]
    # It stays the user's if the trainer has since got a setting of that name.
    resolved |= {key: marked_with(OlderRuns)[key].value for key in taken_by_user(values)}

    resolved |= {key: _absolute(resolved.get(key)) for key in keys_with(Role.PATH)}
    if isinstance(section := resolved.get("task"), dict):
        for node in (section, *task.sources_in(section)):
            node |= {key: _absolute(node[key]) for key in task.having(Role.PATH) if key in node}
    return dict(resolved)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"Cannot resolve {error.full_key or 'the config'}: {reason}. "
            "For a literal ${, write \\${."
        ) from None


def taken_by_user(values: dict[str, Any]) -> list[str]:
    """The newer top-level settings that another key refers to, which makes them the user's own."""
    newer = [key for key in marked_with(OlderRuns) if key in values]
    # Notes that quote ${tags} do not take the tags away, unless the notes are the user's own too.
    referred = set(_top_keys_in({key: v for key, v in values.items() if key != "notes"}))
    if "notes" in referred:
        referred.update(_top_keys_in({"notes": values.get("notes")}))
    return [key for key in newer if key in referred]


def _top_keys_in(node: Any, depth: int = 0) -> Iterator[str]:
    """The top-level keys that a node's ${...} name. Each leading dot goes one level up."""
    if isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _top_keys_in(item, depth + 1)
    elif isinstance(node, str):
        yield from (key for dots, key in _REFERENCE.findall(node) if len(dots) in (0, depth))


def import_first(values: dict[str, Any]) -> None:
    """Imports the modules of `imports`, whose resolvers and registrations the rest may need."""
    names = values.get("imports")
    if not names or "imports" in taken_by_user(values):
        return
    if "${" in str(names):
        register_resolvers(TaskDeclaration())
        with _explaining():
            node = OmegaConf.create(values).imports
            names = OmegaConf.to_object(node) if OmegaConf.is_config(node) else node
    import_modules(coerce(as_list(names), list[str], "imports"))


def _is_referred_to(key: Any, values: dict[str, Any]) -> bool:
    return bool(re.search(rf"(?<!\\)\$\{{\.*{re.escape(str(key))}[.}}\[]", repr(values)))


def task_name(values: dict[str, Any]) -> Any:
    """`task.name`, which may itself be a ${...}. If that fails, `resolve` says why."""
    name = flatten(values).get("task.name")
    if "${" in str(name):
        with suppress(OmegaConfBaseException):
            return OmegaConf.create(values).task.name
    return name


def register_resolvers(task: TaskDeclaration) -> None:
    def per_task(choices: Any, *, _root_: Any) -> Any:
        return next(choices[key] for key in task.default_keys(_root_.task) if key in choices)

    OmegaConf.register_new_resolver("per_task", per_task, replace=True)
    if not OmegaConf.has_resolver("now"):
        OmegaConf.register_new_resolver("now", lambda form: datetime.datetime.now().strftime(form))


def _absolute(value: Any) -> Any:
    """A path that exists, made independent of the working directory. A hub name stays as it is."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if not isinstance(value, str) or not value:
        return value
    path = os.path.expanduser(value)  # noqa: PTH111 - unlike Path's, it leaves ~name.txt alone
    if os.path.exists(path):  # noqa: PTH110 - unlike Path's, it accepts any text
        return os.path.abspath(path)  # noqa: PTH100 - unlike resolve, it keeps a link's own name
    if next(glob.iglob(path, recursive=True), None):  # noqa: PTH207
        return str(Path.cwd() / path)
    return value
