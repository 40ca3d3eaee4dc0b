"""Train PyTorch models from a config, with results that survive interruption and any split.

Importing this package loads neither torch nor transformers: each name loads on first use.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A checkout without symbolic links has optim/ and its siblings only at the top.
if not (Path(__file__).parent / "optim").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from trainer.callback import Callback
    from trainer.errors import TrainerError
    from trainer.haystack import get_scheduler, initialize_optimizer, optimize_model
    from trainer.registry import register_optimizer, register_scheduler, register_task
    from trainer.runs.launch import run
    from trainer.task import Task

__all__ = [
    "Callback",
    "Task",
    "TrainerError",
    "get_scheduler",
    "initialize_optimizer",
    "optimize_model",
    "register_optimizer",
    "register_scheduler",
    "register_task",
    "run",
]

_HOMES = {
    "Callback": "callback",
    "Task": "task",
    "TrainerError": "errors",
    "get_scheduler": "haystack",
    "initialize_optimizer": "haystack",
    "optimize_model": "haystack",
    "register_optimizer": "registry",
    "register_scheduler": "registry",
    "register_task": "registry",
    "run": "runs.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
