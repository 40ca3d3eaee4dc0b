"""Haystack's three set-up functions, with its signatures and defaults, on our builders."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from trainer.errors import ConfigError, did_you_mean
from trainer.optim import build_optimizer
from trainer.schedulers.build import SchedulerRecipe, resolve_scheduler
from trainer.schedulers.defaults import HORIZON_KEYS
from trainer.utils.torch_compat import has_scaled_a_loss, tree_map_only
from trainer.utils.validation import Count, NotNegative, coerce, parameters_of, takes_any_keyword

DEFAULT_OPTIMIZER = {"name": "AdamW", "correct_bias": False, "weight_decay": 0.01}
DEFAULT_WARMUP_SHARE = 0.1

AmpLevel = Literal["O0", "O1", "O2", "O3"]


def initialize_optimizer(
    model: nn.Module,
    n_batches: int,
    n_epochs: int,
    device: torch.device | str,
    learning_rate: float,
    optimizer_opts: Mapping[str, Any] | None = None,
    schedule_opts: Mapping[str, Any] | None = None,
    distributed: bool = False,
    grad_acc_steps: int = 1,
    local_rank: int = -1,
    use_amp: str | bool | None = None,
) -> tuple[Any, Any, Any]:
    """Returns the model, ready to train on `device`, with its optimizer and scheduler.

    The defaults are `BertAdamW` without bias correction, a weight decay of 0.01 on every
    parameter, and a linear schedule with 10% warm-up. You do the accumulating: `grad_acc_steps`
    only sets the horizon, `int(n_batches / grad_acc_steps) * n_epochs`. See `optimize_model` for
    `use_amp` and `distributed`.

    >>> model, optimizer, scheduler = initialize_optimizer(nn.Linear(4, 2), 50, 2, "cpu", 1e-3)
    >>> for _ in range(5):
    ...     model(torch.ones(4)).sum().backward()
    ...     optimizer.step()
    ...     scheduler.step()
    ...     optimizer.zero_grad()
    >>> type(optimizer).__name__, scheduler.get_last_lr()
    ('BertAdamW', [0.0005])
    """
    for name, value in (("n_batches", n_batches), ("n_epochs", n_epochs)):
        coerce(value, NotNegative, name)
    horizon = int(n_batches / coerce(grad_acc_steps, Count, "grad_acc_steps")) * n_epochs
    if not horizon:
        warnings.warn(
            "int(n_batches / grad_acc_steps) * n_epochs is 0, so a decaying schedule keeps the "
            "rate at 0. Lower grad_acc_steps.",
            stacklevel=2,
        )
    if optimizer_opts is None:
        optimizer_opts = DEFAULT_OPTIMIZER
    if schedule_opts is None:
        schedule_opts = {"name": "LinearWarmup", "num_warmup_steps": DEFAULT_WARMUP_SHARE * horizon}
    options = {**coerce(optimizer_opts, dict, "optimizer_opts"), "lr": learning_rate}
    if optimizer_opts.get("lr", learning_rate) != learning_rate:
        warnings.warn("learning_rate replaces the lr in optimizer_opts.", stacklevel=2)
    schedule = {"num_training_steps": horizon, **coerce(schedule_opts, dict, "schedule_opts")}

    # The model moves first, because the device and dtype decide which kernel the optimizer gets.
    model = _place(model, device, _amp_level(use_amp))
    options["no_decay"] = _matching_fragments(model, options.get("no_decay") or [])
    optimizer = build_optimizer(model, options)
    scheduler = get_scheduler(optimizer, schedule)
    model, _ = optimize_model(model, device, local_rank, optimizer, distributed, use_amp)
    return model, optimizer, scheduler


def get_scheduler(optimizer: Optimizer, opts: Mapping[str, Any]) -> Any:
    """The scheduler that `opts` names. A key that it does not take is left out, with a warning.

    The horizon is `opts["num_training_steps"]`. A copy of `opts` is kept as `scheduler.opts`.
    """
    options = dict(coerce(opts, dict, "opts"))
    name, horizon = options.pop("name", None), options.pop("num_training_steps", None)
    if horizon is not None:
        coerce(horizon, NotNegative, "num_training_steps")
    entry = resolve_scheduler(name)
    accepted = list(parameters_of(entry.target))
    if "num_warmup_steps" in accepted and "num_warmup_steps" not in options:
        accepted.append("warmup_proportion")
    if not takes_any_keyword(entry.target):
        for key in [key for key in options if key not in accepted]:
            del options[key]
            hint = did_you_mean(str(key), accepted)
            warnings.warn(f"{name} does not use {key!r}, so it is ignored.{hint}", stacklevel=2)

    warmup = coerce(options.pop("num_warmup_steps", None), NotNegative | None, "num_warmup_steps")
    recipe = _LiteralRecipe.read({**options, "name": name})
    scheduler = dataclasses.replace(recipe, num_warmup_steps=warmup).build(optimizer, horizon)
    scheduler.opts = dict(opts)
    return scheduler


def optimize_model(
    model: nn.Module,
    device: torch.device | str,
    local_rank: int,
    optimizer: Optimizer | None = None,
    distributed: bool = False,
    use_amp: str | bool | None = None,
) -> tuple[Any, Any]:
    """Moves the model to `device`, and wraps it for DDP or for this process's several GPUs.

    `use_amp` is "O0" (fp32), "O1" or "O2" (the forward pass under fp16 autocast) or "O3" (fp16
    weights). Outputs are float32 at every level. The optimizer gets a `torch.amp.GradScaler` as
    `optimizer.scaler`, which is enabled at O1 and O2, so one loop serves all levels:

    >>> model = nn.Linear(4, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> model, optimizer = optimize_model(model, "cpu", -1, optimizer, use_amp="O1")
    >>> optimizer.scaler.scale(model(torch.ones(4)).mean()).backward()
    >>> optimizer.scaler.step(optimizer)
    >>> optimizer.scaler.update()
    """
    level, device = _amp_level(use_amp), torch.device(device)
    model = _place(model, device, level)
    if distributed:
        model = _distribute(model, device, local_rank)
    elif device.type == "cuda" and torch.cuda.device_count() > 1:
        model = WrappedDataParallel(model)

    if level != "O0":
        # A hook would miss scripts that call model.forward directly. The wrapper is patched, since
        # DataParallel's replicas would all run the model's patch on the first GPU's weights.
        in_fp16 = functools.partial(_forward_in_fp16, model.forward, device.type, level == "O3")
        model.forward = functools.update_wrapper(in_fp16, model.forward)
    if optimizer is not None:
        if optimizer.state:  # Loading moves the state to where its parameters now are.
            optimizer.load_state_dict(optimizer.state_dict())
        _attach_scaler(optimizer, device, enabled=level in ("O1", "O2"))
    return model, optimizer


class _ReachesModule(nn.Module):
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":  # It is not set yet, as happens while unpickling.
                raise
            return getattr(self.module, name)


class WrappedDataParallel(_ReachesModule, DataParallel):
    """DataParallel through which the model's own attributes stay reachable."""


class WrappedDDP(_ReachesModule, DistributedDataParallel):
    """DDP through which the model's own attributes stay reachable."""


class _LiteralRecipe(SchedulerRecipe):
    """Fills in only the horizon and what would otherwise fail, and leaves given values alone."""

    def arguments_for(self, optimizer: Optimizer, total_steps: int | None) -> dict[str, Any]:
        required = [k for k, p in parameters_of(self.entry.target).items() if p.default is p.empty]
        wanted = {*required, *HORIZON_KEYS, "num_warmup_steps", "cycle_momentum", "min_lr_rate"}
        filled = super().arguments_for(optimizer, total_steps)
        return {key: value for key, value in filled.items() if key in wanted} | self.arguments


def _amp_level(use_amp: str | bool | None) -> AmpLevel:
    # Later versions of Haystack took a flag instead of apex's levels.
    return "O1" if use_amp is True else coerce(use_amp or "O0", AmpLevel, "use_amp")


def _place(model: nn.Module, device: torch.device | str, level: AmpLevel) -> nn.Module:
    """The bare model on the device. An earlier call may have wrapped it already."""
    if isinstance(model, DataParallel | WrappedDDP):
        model = model.module
    if getattr(model.forward, "func", None) is _forward_in_fp16:
        model.forward = model.forward.__wrapped__  # type: ignore[attr-defined]
    model = model.to(device)
    return model.half() if level == "O3" else model


def _matching_fragments(model: nn.Module, no_decay: Any) -> list[str]:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    matching = []
    for fragment in [no_decay] if isinstance(no_decay, str) else no_decay:
        if any(fragment in name for name in names):
            matching.append(fragment)
        else:
            warnings.warn(f"{fragment!r} in no_decay matches no parameter.", stacklevel=3)
    return matching


def _distribute(model: nn.Module, device: torch.device, local_rank: int) -> nn.Module:
    if not torch.distributed.is_initialized():
        raise ConfigError(
            "distributed=True needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    if device.type != "cuda":  # SyncBatchNorm and device_ids exist on GPUs only.
        return WrappedDDP(model, find_unused_parameters=True)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    gpu = local_rank if local_rank >= 0 else next(model.parameters()).device.index
    return WrappedDDP(model, device_ids=[gpu], output_device=gpu, find_unused_parameters=True)


def _forward_in_fp16(
    forward: Callable[..., Any], device_type: str, pure: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if pure:
        args, kwargs = _cast((args, kwargs), torch.float32, torch.float16)
    with torch.autocast(device_type, torch.float16, enabled=not pure):
        outputs = forward(*args, **kwargs)
    return _cast(outputs, torch.float16, torch.float32)


def _cast(tree: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(new) if x.dtype == old else x, tree)


def _attach_scaler(optimizer: Any, device: torch.device, enabled: bool) -> None:
    optimizer.scaler = torch.amp.GradScaler(device.type, enabled=enabled)
    optimizer.register_step_pre_hook(_warn_if_unscaled)


def _warn_if_unscaled(optimizer: Any, *_: Any) -> None:
    if optimizer.scaler.is_enabled() and not has_scaled_a_loss(optimizer.scaler):
        warnings.warn(
            "Small fp16 gradients vanish unless the loss is scaled, and optimizer.scaler has not "
            "been used. Call optimizer.scaler.scale(loss).backward(), .step(optimizer) and "
            ".update(), or set optimizer.scaler to a GradScaler of your own.",
            stacklevel=1,
        )
