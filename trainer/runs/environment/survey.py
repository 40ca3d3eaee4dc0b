"""Finds out which software and hardware a start runs on."""

import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer.config.schema import Config
from trainer.errors import ConfigError, in_words
from trainer.parallel.world import World
from trainer.runs.environment.code import code_checksums, is_installed
from trainer.runs.environment.git import git_state
from trainer.utils.console import log
from trainer.utils.instantiate import import_object
from trainer.utils.validation import is_target


def survey_software(
    config: Config, owners: Sequence[object], named: Sequence[object]
) -> dict[str, Any]:
    """`owners` are the task and the callbacks, and `named` the optimizer and the scheduler."""
    code = {}
    try:
        sections = [config.task, config.optim, config.sched, config.callbacks]
        code = code_checksums(owners, [*named, *_targets(sections)])
    except Exception as error:  # No object of the user's may be too odd to train with.
        log.warning("A resume will not notice changes to your code: %s", in_words(error))
    modules = [type(owners[0]).__module__, *code]
    return {
        "git": _first_repository([name for name in modules if name in code]),
        "code": code,
        "python": platform.python_version(),
        "packages": installed_packages(),
    }


def survey_hardware(world: World) -> dict[str, Any]:
    """It is that of rank 0's node."""
    device = world.device
    return {
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "device": device.type,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cuda": torch.version.cuda if device.type == "cuda" else None,
        "processes": world.size,
        "threads": torch.get_num_threads(),
    }


def installed_packages() -> dict[str, str]:
    """Versions by name, from the names of the metadata's folders.

    `importlib.metadata` would parse every package's description, which takes far longer.
    """
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError, TypeError, ValueError):
            for name in sorted(os.listdir(folder or ".")):  # noqa: PTH208
                if match := re.fullmatch(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info", name):
                    found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(found.items()))


def _targets(node: Any) -> Iterator[object]:
    if is_target(node):
        with suppress(ConfigError):  # Under `_recursive_: false`, it may mean anything.
            yield import_object(str(node["_target_"]))
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _targets(child)


def _first_repository(modules: list[str]) -> dict[str, Any] | None:
    """The repository of the user's code, or else of the working directory."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    file = next(filter(None, files), None)
    with suppress(OSError):
        has_home = file and not is_installed(file)
        return git_state(Path(str(file)).resolve().parent if has_home else Path.cwd())
    return None


@cache
def _cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
