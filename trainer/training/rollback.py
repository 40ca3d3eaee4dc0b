"""Puts back what forward passes change, when a step is skipped or has to be taken again."""

import copy
from typing import Any

from torch import Tensor, nn

from trainer.task import Task
from trainer.utils.console import log
from trainer.utils.torch_compat import changes_in_place, is_saved_buffer, tree_leaves

# A larger tensor is too dear to copy at every step, so it is only watched for changes.
LARGEST_STATISTIC = 1 << 16  # elements


class Rollback:
    """Covers the buffers that a checkpoint holds, and the `state_dict` of a task that has one."""

    def __init__(self, model: nn.Module | None, task: Task | None) -> None:
        self._task: Any = task if hasattr(task, "state_dict") else None
        # They are kept by owner and name, since a module may replace a buffer with a new tensor.
        self._places = [
            (module, name)
            for module in (() if model is None else model.modules())
            for name, _ in module.named_buffers(recurse=False)
            if is_saved_buffer(module, name)
        ]
        self._buffers: list[Tensor | None] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._task_state: Any = None

    def mark(self) -> None:
        """Notes the state to go back to."""
        self._watched = []
        self._buffers = [self._kept(getattr(module, name)) for module, name in self._places]
        if self._task is not None:
            try:
                self._task_state = self._copy_of(self._task.state_dict())
            except Exception as error:  # The first save says what is wrong with such a state.
                log.debug("The task's state cannot be copied: %r", error)
                self._task_state = None

    def restore_statistics(self) -> None:
        for (module, name), before in zip(self._places, self._buffers, strict=True):
            if before is not None and before.numel() <= LARGEST_STATISTIC:
                setattr(module, name, _holding(getattr(module, name), before.clone()))

    def restore(self) -> bool:
        """Returns whether everything is now as it was at the mark. It uses up the copies."""
        if any(changes_in_place(tensor) != changes for tensor, changes in self._watched):
            return False
        for (module, name), before in zip(self._places, self._buffers, strict=True):
            setattr(module, name, _holding(getattr(module, name), before))
        if self._task is None:
            return True
        if self._task_state is None or not hasattr(self._task, "load_state_dict"):
            return False
        self._task.load_state_dict(self._task_state)
        return True

    def _kept(self, tensor: Any) -> Any:
        if tensor is None:  # A module may clear a buffer.
            return None
        if tensor.numel() <= LARGEST_STATISTIC:
            return tensor.detach().clone()
        self._watched.append((tensor, changes_in_place(tensor)))
        return tensor.detach()

    def _copy_of(self, state: Any) -> Any:
        tensors = [each for each in tree_leaves(state) if isinstance(each, Tensor)]
        return copy.deepcopy(state, memo={id(each): self._kept(each) for each in tensors})


def _holding(buffer: Tensor | None, values: Tensor | None) -> Tensor | None:
    """The same tensor where that is possible, so that other references to it stay right."""
    if buffer is None or values is None:
        return values
    buffer.data = values
    return buffer
