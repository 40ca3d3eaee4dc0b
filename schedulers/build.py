"""Builds a scheduler from a plain dict of options."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from trainer.errors import ConfigError
from trainer.registry import SCHEDULERS, Entry
from trainer.schedulers.defaults import HORIZON_KEYS, fill_defaults
from trainer.schedulers.warmup import Warmup, takes_metric
from trainer.utils.console import log
from trainer.utils.instantiate import import_object
from trainer.utils.validation import (
    Count,
    Fraction,
    NotNegative,
    Positive,
    Proportion,
    Whole,
    check_arguments,
    coerce,
    parameters_of,
    require_arguments,
)

WARMUP_KEYS = ("warmup_proportion", "num_warmup_steps")

# The libraries accept any number for these, and then fail mid-run or make the rate negative.
_RANGES: dict[str, Any] = {
    **dict.fromkeys((*HORIZON_KEYS, "step_size", "step_size_up", "timescale"), Count),
    **dict.fromkeys(("step_size_down", "num_decay_steps", "num_stable_steps", "patience"), Whole),
    **dict.fromkeys(("gamma", "factor", "num_cycles", "div_factor", "final_div_factor"), Positive),
    **dict.fromkeys(("base_lr", "max_lr", "min_lr", "eta_min", "lr_end", "power"), NotNegative),
    **dict.fromkeys(("min_lr_rate", "min_lr_ratio", "warmup_lr_rate"), Proportion),
    "pct_start": Fraction,
}

# These two pass any keyword on to a class, whose signature is the one to check against.
_CLASS_BEHIND = {
    "get_reduce_on_plateau_schedule": "torch:ReduceLROnPlateau",
    "get_greedy_schedule": "transformers:GreedyLR",
}


def build_scheduler(optimizer: Optimizer, opts: Mapping[str, Any], total_steps: int) -> Any:
    """The scheduler that `opts` names, for a run of `total_steps` updates.

    `opts` has a `name`, the constructor's arguments, and for any scheduler `warmup_proportion` or
    `num_warmup_steps`. The horizon is filled in unless it is given. `opts` is not modified.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    >>> scheduler = build_scheduler(optimizer, {"name": "StepLR", "num_warmup_steps": 2}, 100)
    >>> optimizer.step(); scheduler.step(); scheduler.get_last_lr()
    [0.05]
    """
    recipe, lr = SchedulerRecipe.read(opts), optimizer.defaults.get("lr")
    cycles = recipe.entry.target in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
    if cycles and recipe.arguments.get("max_lr", lr) != lr:
        log.warning("The scheduler's max_lr sets the peak rate, in place of the optimizer's lr.")
    return recipe.build(optimizer, total_steps)


@dataclass(frozen=True)
class SchedulerRecipe:
    """Options that have passed every check which needs no optimizer."""

    entry: Entry
    arguments: dict[str, Any]
    warmup_proportion: float | None
    num_warmup_steps: float | None

    @classmethod
    def read(cls, opts: Mapping[str, Any]) -> Self:
        options = dict(opts)
        entry = resolve_scheduler(options.pop("name", None))
        proportion, steps = (options.pop(key, None) for key in WARMUP_KEYS)
        if proportion is not None and steps is not None:
            raise ConfigError(
                "sched.warmup_proportion and sched.num_warmup_steps say the same thing. Give one."
            )
        proportion = coerce(proportion, Proportion | None, "sched.warmup_proportion")
        steps = coerce(steps, NotNegative | None, "sched.num_warmup_steps")
        if steps is not None and 0 < steps < 1:
            raise ConfigError(
                f"sched.num_warmup_steps counts steps, and {steps} is less than one. "
                f"For a share of the run, use sched.warmup_proportion={steps}."
            )

        accepted = parameters_of(entry.target)
        # Null stands for "fill it in", so that a YAML file can list such a key.
        options = {k: v for k, v in options.items() if v is not None or k not in accepted}
        for key in ("lr_lambda", "scale_fn"):
            if isinstance(options.get(key), str):
                options[key] = import_object(options[key])
        # ChainedScheduler takes its optimizer last.
        skip = 0 if entry.target is lr_scheduler.ChainedScheduler else 1
        arguments = check_arguments(
            entry.target, options, "sched", skip=skip, also_known=WARMUP_KEYS, complete=False
        )
        for key in _RANGES.keys() & arguments.keys():
            if entry.source in SCHEDULERS.libraries and not isinstance(arguments[key], list):
                arguments[key] = coerce(arguments[key], _RANGES[key], f"sched.{key}")
        return cls(entry, arguments, proportion, steps)

    def warmup_steps(self, total_steps: int | None) -> float:
        if self.num_warmup_steps is not None:
            steps = self.num_warmup_steps
            return int(steps) if steps.is_integer() else steps
        if self.warmup_proportion and total_steps is None:
            raise ConfigError("warmup_proportion needs the run's length. Add num_training_steps.")
        return int((self.warmup_proportion or 0) * (total_steps or 0))

    @property
    def has_own_warmup(self) -> bool:
        return "num_warmup_steps" in parameters_of(self.entry.target)

    def arguments_for(self, optimizer: Optimizer, total_steps: int | None) -> dict[str, Any]:
        """What the constructor gets: the given arguments and those filled in."""
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise ConfigError(
                f"{type(optimizer).__name__} sets its own rate here, so no schedule can take "
                "effect. Remove optim.relative_step and give optim.lr."
            )
        given = self.arguments
        if self.has_own_warmup:
            given = {**given, "num_warmup_steps": self.warmup_steps(total_steps)}
        return fill_defaults(self.entry.target, given, optimizer, self._horizon(total_steps))

    def _horizon(self, total_steps: int | None) -> int | None:
        """The steps that the scheduler itself sees, which leaves out a warm-up in front of it."""
        if self.has_own_warmup or total_steps is None:
            return total_steps
        return max(1, total_steps - int(self.warmup_steps(total_steps)))

    def build(self, optimizer: Optimizer, total_steps: int | None) -> Any:
        target, arguments = self.entry.target, self.arguments_for(optimizer, total_steps)
        require_arguments(target, arguments, "sched", skip=1)
        try:
            if target in (lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
                horizon = self._horizon(total_steps)
                scheduler = _build_composite(target, arguments, optimizer, horizon)
            else:
                scheduler = target(optimizer, **arguments)
        except ConfigError:
            raise
        except (ValueError, KeyError, ZeroDivisionError) as error:
            raise ConfigError(
                f"{self.entry.name} refuses the settings of sched: {error}"
            ) from error
        if not hasattr(scheduler, "step"):
            raise ConfigError(f"sched.name must name a scheduler; {self.entry.name} has no step.")
        warmup = self.warmup_steps(total_steps)
        return Warmup(scheduler, warmup) if warmup and not self.has_own_warmup else scheduler


def resolve_scheduler(name: Any) -> Entry:
    if not isinstance(name, str):
        raise ConfigError("The scheduler needs a name, such as sched.name=LinearWarmup.")
    entry = SCHEDULERS.resolve(name)
    if entry.name in ("AdafactorSchedule", "get_adafactor_schedule"):
        raise ConfigError(
            f"{entry.name} only reports the rate that Adafactor chose, and schedules nothing. "
            "Use sched=inverse_sqrt, which is the curve that Adafactor follows."
        )
    return SCHEDULERS.resolve(_CLASS_BEHIND[entry.name]) if entry.name in _CLASS_BEHIND else entry


def _build_composite(
    target: Any, arguments: dict[str, Any], optimizer: Optimizer, total_steps: int | None
) -> Any:
    """SequentialLR or ChainedScheduler, whose `schedulers` may be dicts of options."""
    parts = arguments.get("schedulers")
    if not parts or not all(isinstance(part, Mapping | LRScheduler) for part in parts):
        raise ConfigError(
            f"{target.__name__} needs its parts, as in "
            "sched.schedulers=[{name:ConstantLR},{name:ExponentialLR,gamma:0.9}]."
        )
    lengths = [total_steps] * len(parts)
    if total_steps is not None and len(arguments.get("milestones", [])) == len(parts) - 1 > 0:
        bounds = itertools.pairwise([0, *arguments["milestones"], total_steps])
        lengths = [max(1, end - start) for start, end in bounds]
    built = [
        SchedulerRecipe.read(part).build(optimizer, length) if isinstance(part, Mapping) else part
        for part, length in zip(parts, lengths, strict=True)
    ]
    if any(isinstance(part, Warmup) for part in built):
        raise ConfigError(f"Give the warm-up to {target.__name__} itself, not to one of its parts.")
    if any(map(takes_metric, built)):
        raise ConfigError(
            f"{target.__name__} cannot pass a metric on to its parts. For a warm-up before "
            "such a scheduler, choose it directly and add sched.warmup_proportion."
        )
    return target(**{**arguments, "optimizer": optimizer, "schedulers": built})
