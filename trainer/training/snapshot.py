"""Undoes whatever a trial does to the user's objects, so that the run is as it would be without."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.task import Task
from trainer.utils.seeding import generators_kept

# Anything larger is taken to be data or weights, which a pass only reads. Buffers are always kept.
LARGEST_COPIED = 1 << 16  # elements


@contextmanager
def leaving_no_trace(task: Task, model: nn.Module, dataset: Any) -> Iterator[None]:
    """Puts back their attributes, the task's state, the buffers and the generators."""
    with ExitStack() as undo, generators_kept(next(model.parameters()).device):
        seen: set[int] = set()
        for buffer in model.buffers():
            seen.add(id(buffer))
            undo.callback(_put_back, buffer, buffer.clone())
        for owner in (task, model, dataset):
            _remember(getattr(owner, "__dict__", None), undo.callback, seen)
        if hasattr(task, "state_dict") and hasattr(task, "load_state_dict"):
            undo.callback(task.load_state_dict, copy.deepcopy(task.state_dict()))
        yield


def _remember(value: Any, later: Callable[..., Any], seen: set[int]) -> None:
    """Arranges for `value` to be restored in place, so that other references to it stay right."""
    if isinstance(value, str | int | float | None) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module):
        _remember(vars(value), later, seen)
    elif isinstance(value, Tensor):
        if value.layout is torch.strided and value.numel() <= LARGEST_COPIED:
            later(_put_back, value, value.detach().clone())
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and value.size <= LARGEST_COPIED:
            later(np.copyto, value, value.copy())
    elif isinstance(value, dict | list | set | deque | tuple) and len(value) <= LARGEST_COPIED:
        if not isinstance(value, tuple):
            later(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        # The rows of a long list are data.
        for item in value.values() if isinstance(value, dict) else list(value)[:64]:
            _remember(item, later, seen)
    elif isinstance(value, (torch.Generator, np.random.RandomState)):
        later(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        later(partial(setattr, value.bit_generator, "state"), value.bit_generator.state)
    elif type(value) is random.Random:
        later(value.setstate, value.getstate())


@torch.no_grad()
def _put_back(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape != before.shape:
        tensor.data = before
    elif not tensor.is_sparse and not tensor.equal(before):
        tensor.copy_(before)


def _refill(container: Any, before: Any) -> None:
    if not (container or before):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in before.items():  # A Counter's update would add.
            container[key] = item
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)
