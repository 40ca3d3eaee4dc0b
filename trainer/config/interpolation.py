"""Resolves ${...} and makes paths absolute, so that the saved config stands on its own."""

import datetime
import glob
import os
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.errors import ConfigError

PRETRAINED_TASKS = ("classify", "causal_lm", "seq2seq")
FILE_TASKS = ("char_lm", *PRETRAINED_TASKS)


def resolve(values: dict[str, Any], known_keys: set[str]) -> dict[str, Any]:
    register_resolvers()
    try:
        config = OmegaConf.create(values)
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key} has no default. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"Cannot resolve {error.full_key or 'the config'}: {reason}. "
            "For a literal ${, write \\${."
        ) from None

    # A key of the user's own takes effect if another key refers to it.
    for key in resolved.keys() - known_keys:
        if re.search(rf"(?<!\\)\$\{{\.*{re.escape(str(key))}[.}}\[]", repr(values)):
            del resolved[key]

    resolved["init_from"] = _absolute(resolved.get("init_from"))
    task = resolved.get("task")
    if isinstance(task, dict) and task.get("name") in FILE_TASKS:
        task |= {key: _absolute(task[key]) for key in ("train", "val", "model") if key in task}
    return dict(resolved)


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("per_task", _per_task, replace=True)
    if not OmegaConf.has_resolver("now"):
        OmegaConf.register_new_resolver("now", lambda form: datetime.datetime.now().strftime(form))


def _per_task(choices: Any, *, _root_: Any) -> Any:
    """The most specific of several defaults: for LoRA, the task, pretrained models, or any."""
    name = _root_.task.get("name")
    pretrained = name in PRETRAINED_TASKS
    kinds = ["lora"] * bool(pretrained and _root_.task.get("lora")) + [name]
    kinds += ["pretrained"] * pretrained + ["default"]
    return next(choices[kind] for kind in kinds if kind in choices)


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
