"""Gradient accumulation for a loop of your own."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from trainer.errors import ConfigError
from trainer.optim.base import is_integer, require
from trainer.utils.torch_compat import uncompiled
from trainer.utils.validation import Positive, coerce, needs_argument


class GradientMerge:
    """Applies an optimizer once in `k_steps` backward passes, as Paddle's gradient merge does.

        g = (g₁ + … + gₖ) / k,  or the sum with avg=False

    Call `step()` and `zero_grad()` after every backward pass, and `flush()` when the data ends.
    Gradients add up in `.grad`, so whatever belongs to a whole update is handed over and not
    called by you: the `scaler` (only `scaler.scale(loss)` stays yours), the `scheduler`, which
    stands still when the scaler skips an update, and `clip_norm`, a limit on the norm of g.

    >>> import torch
    >>> from trainer.optim import GradientMerge
    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> _ = torch.nn.init.zeros_(model.weight)
    >>> merged = GradientMerge(torch.optim.SGD(model.parameters(), lr=1.0), k_steps=2)
    >>> for x in [1.0, 3.0, 10.0]:
    ...     with merged.no_sync(model):  # DDP communicates on the k-th pass only
    ...         model(torch.tensor([x])).sum().backward()
    ...     merged.step()
    ...     merged.zero_grad()
    ...     print(model.weight.item())
    0.0
    -2.0
    -2.0
    >>> merged.flush()
    >>> model.weight.item()
    -12.0
    """

    # This lets `step` notice `scaler.step(merged)`, which would otherwise silently unscale the
    # earlier passes' gradients again and again.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        inner_optimizer: torch.optim.Optimizer,
        k_steps: int = 1,
        avg: bool = True,
        *,
        scaler: torch.amp.GradScaler | None = None,
        scheduler: LRScheduler | None = None,
        clip_norm: float | None = None,
    ) -> None:
        is_optimizer = isinstance(inner_optimizer, torch.optim.Optimizer)
        require(is_optimizer, "inner_optimizer", "a torch optimizer", inner_optimizer)
        if clip_norm is not None:
            coerce(clip_norm, Positive, "clip_norm")
        if isinstance(inner_optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS recomputes its gradient, so accumulate inside its closure.")
        if scheduler is not None and needs_argument(scheduler.step):
            raise ConfigError(
                f"{type(scheduler).__name__} needs a metric. Leave it out and step it yourself."
            )
        self.inner_optimizer = inner_optimizer
        self.k_steps = k_steps
        self.avg = coerce(avg, bool, "avg")
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.scheduler = scheduler
        self.clip_norm = clip_norm
        self._pending = 0
        # This is (rank, world size) for as long as `.grad` holds only this rank's gradients.
        self._local_to: tuple[int, int] | None = None
        self._ddp: DistributedDataParallel | None = None
        self._watch: RemovableHandle | None = None

    @property
    def k_steps(self) -> int:
        """Passes per update. If lowered mid-window, the update averages over its real count."""
        return self._k_steps

    @k_steps.setter
    def k_steps(self, k_steps: int) -> None:
        require(is_integer(k_steps) and k_steps > 0, "k_steps", "a positive integer", k_steps)
        self._k_steps = int(k_steps)

    @property
    def pending(self) -> int:
        """The passes that wait for the next update; 0 right after one."""
        return self._pending

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner_optimizer.param_groups

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Encloses a forward and backward pass. Does nothing unless the model is in DDP."""
        model = uncompiled(model)
        if not isinstance(model, DistributedDataParallel):
            yield
            return
        self._ddp = model
        if self._pending + 1 < self.k_steps:
            self._local_to = self._rank_and_world_size()
            with model.no_sync():
                yield
        else:
            yield
            self._local_to = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Counts a backward pass, and updates if it is the k-th. Returns the closure's loss."""
        if hasattr(self, "found_inf"):
            del self.found_inf
            raise ConfigError(
                "Instead of scaler.step(merged), pass scaler= to GradientMerge and call "
                "merged.step(): gradients must be unscaled once per update."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._pending += 1
        if self._pending >= self.k_steps:
            self.flush()
        elif self._watch is None:
            self._watch_gradients()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, unless they are still waiting for their update."""
        if not self._pending:
            self.inner_optimizer.zero_grad(set_to_none)

    def flush(self) -> None:
        """Updates now from the waiting passes, if any. Under DDP, every process must call it."""
        if not self._pending:
            return
        self._stop_watching()
        if self._local_to is not None:
            self._average_over_ranks()
        if self.avg and self._pending > 1:
            for param in self._params():
                if param.grad is not None:
                    param.grad.detach().div_(self._pending)
        updated = self._update()
        self._pending = 0
        self.inner_optimizer.zero_grad()
        if updated and self.scheduler is not None:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's, scaler's and scheduler's state, and a half-full window's gradients.

        Mid-window under `no_sync`, each process has gradients of its own and must save its own.
        """
        grads = [param.grad for param in self._params()] if self._pending else []
        return {
            "optimizer": self.inner_optimizer.state_dict(),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "k_steps": self.k_steps,
            "avg": self.avg,
            "pending": self._pending,
            "gradients": {i: g.detach().clone() for i, g in enumerate(grads) if g is not None},
            "local_to": self._local_to if self._pending else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores all that `state_dict` holds. Call it with the model on its final device."""
        local_to = state_dict["local_to"]
        if local_to is not None and tuple(local_to) != self._rank_and_world_size():
            raise ConfigError(
                f"This state holds the unshared gradients of process {local_to[0]} of "
                f"{local_to[1]}. Load each process's own state, or flush() before saving."
            )
        if state_dict["pending"] and (state_dict["scaler"] is None) != (self.scaler is None):
            raise ConfigError(
                "This state's waiting gradients were saved with another loss scaling. "
                "Load it with a scaler exactly if it had one, or flush() before saving."
            )
        self.inner_optimizer.load_state_dict(state_dict["optimizer"])
        for name, part in (("scaler", self.scaler), ("scheduler", self.scheduler)):
            if part is not None and state_dict[name] is not None:
                part.load_state_dict(state_dict[name])
        self.k_steps, self.avg = state_dict["k_steps"], state_dict["avg"]
        self._pending = state_dict["pending"]
        self._stop_watching()
        self._local_to = None if local_to is None else self._rank_and_world_size()
        for index, param in enumerate(self._params()):
            grad = state_dict["gradients"].get(index)
            if grad is None or grad.is_sparse:
                param.grad = None if grad is None else grad.to(param, copy=True)
            else:
                param.grad = torch.empty_like(param).copy_(grad)
        if self.scaler is not None:
            # A scaler sets itself up when it first scales, but flush() may come before that.
            self.scaler.scale(torch.ones((), device=self._params()[0].device))

    def _watch_gradients(self) -> None:
        """A loop that still calls `model.zero_grad()` would train on one pass in k, unnoticed."""
        used = (p for p in self._params() if p.grad is not None and p.requires_grad)
        if (param := next(used, None)) is not None:
            self._watch = param.register_hook(functools.partial(_warn_if_cleared, param))

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.remove()
            self._watch = None

    def _update(self) -> bool:
        """Steps the optimizer. False if the scaler skipped the update for an overflow."""
        if self.clip_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(self.inner_optimizer)
            nn.utils.clip_grad_norm_(self._params(), self.clip_norm)
        if self.scaler is None:
            self.inner_optimizer.step()
            return True
        scale = self.scaler.get_scale()
        self.scaler.step(self.inner_optimizer)
        self.scaler.update()
        return self.scaler.get_scale() >= scale

    def _average_over_ranks(self) -> None:
        """Does DDP's averaging, for a window that ends before the pass that would have done it."""
        group = None if self._ddp is None else self._ddp.process_group
        params = self._params()
        used = torch.tensor([p.grad is not None for p in params], device=params[0].device).int()
        dist.all_reduce(used, group=group)
        for param, users in zip(params, used.tolist(), strict=True):
            if users:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
                dist.all_reduce(param.grad.div_(dist.get_world_size(group)), group=group)
        self._local_to = None

    def _rank_and_world_size(self) -> tuple[int, int]:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]


def _warn_if_cleared(param: Tensor, new_gradient: Tensor) -> None:
    if param.grad is None:
        warnings.warn(
            "Gradients that GradientMerge was collecting have been cleared, so those passes are "
            "lost. Call its zero_grad(), not the model's or the inner optimizer's.",
            stacklevel=1,
        )
