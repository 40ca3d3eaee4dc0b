"""Puts a model in eval mode, or sets its compiled code aside, for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train()
        for module, training in modes.items():
            module.training = training


def running_eagerly(compiled: bool) -> AbstractContextManager[Any]:
    """Hooks and dispatch modes cannot see into compiled code. The compiler is slow to import."""
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
