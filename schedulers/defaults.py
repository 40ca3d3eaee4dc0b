"""Fills in the arguments that depend on the run: its length, and each group's rate."""

from typing import Any

from torch.optim import Optimizer, lr_scheduler

from trainer.errors import ConfigError
from trainer.utils.validation import parameters_of

# Every library has its own word for the horizon, and `total_iters` would silently default to 5.
HORIZON_KEYS = ("num_training_steps", "total_steps", "T_max", "total_iters")


def fill_defaults(
    target: Any, given: dict[str, Any], optimizer: Optimizer, horizon: int | None
) -> dict[str, Any]:
    """`given`, with every argument that it leaves open and the run can supply."""
    accepted = parameters_of(target, skip=1)
    arguments = {} if horizon is None else _by_horizon(target, given, horizon)
    arguments = {key: value for key, value in arguments.items() if key in accepted} | given

    if target in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR):
        _fill_cycle(target, arguments, optimizer)
    floor_keys = {"min_lr", "min_lr_rate"}
    if floor_keys <= accepted.keys() and floor_keys.isdisjoint(given):
        arguments["min_lr_rate"] = 0.1
    if target.__name__ == "GreedyLR":
        # Its own floor of 1e-3 lies above most rates, which it could then never lower.
        arguments.setdefault("min_lr", [group["lr"] / 100 for group in optimizer.param_groups])
    if target is lr_scheduler.OneCycleLR and horizon is not None:
        _check_cycle_covers_run(arguments, horizon)
    if {"num_training_steps", "num_warmup_steps"} <= arguments.keys():
        _check_room_for_decay(target, arguments)
    return arguments


def _by_horizon(target: Any, given: dict[str, Any], horizon: int) -> dict[str, Any]:
    defaults: dict[str, Any] = dict.fromkeys(HORIZON_KEYS, horizon)
    after_warmup = max(0, horizon - given.get("num_warmup_steps", 0))
    if "steps_per_epoch" in given or "num_stable_steps" in given:
        defaults.clear()  # The length was given in another way.
    defaults |= {
        "num_decay_steps": min(max(1, horizon // 5), after_warmup),
        "step_size_up": max(1, horizon // 8),
        "step_size": max(1, -(-horizon // 3)),
        "T_0": horizon,
    }
    if target is lr_scheduler.MultiStepLR:
        defaults["milestones"] = [max(1, horizon // 2), max(1, horizon * 3 // 4)]
    if target is lr_scheduler.ExponentialLR:
        defaults["gamma"] = 0.01 ** (1 / max(1, horizon))
    if target.__name__ == "get_inverse_sqrt_schedule" and not given.get("num_warmup_steps"):
        defaults["timescale"] = max(1, horizon // 10)
    return defaults


def _fill_cycle(target: Any, arguments: dict[str, Any], optimizer: Optimizer) -> None:
    """The peak is the optimizer's rate, and groups keep the ratios between their rates."""
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    # Where every group has a rate of its own, the optimizer's is a default that nobody chose.
    base = optimizer.defaults["lr"] if optimizer.defaults.get("lr") in rates else max(rates)
    for key in ("max_lr", "base_lr"):
        if isinstance(arguments.get(key), float) and base:
            arguments[key] = [arguments[key] * (rate / base) for rate in rates]
    peaks = arguments.setdefault("max_lr", rates)
    if target is lr_scheduler.CyclicLR and "base_lr" not in arguments:
        arguments["base_lr"] = [peak / 10 for peak in peaks] if base else 0.0
    has_momentum = "momentum" in optimizer.defaults or "betas" in optimizer.defaults
    arguments.setdefault("cycle_momentum", has_momentum)
    if not arguments["cycle_momentum"] and {"base_momentum", "max_momentum"} & arguments.keys():
        raise ConfigError("base_momentum and max_momentum need sched.cycle_momentum=true.")


def _check_cycle_covers_run(arguments: dict[str, Any], horizon: int) -> None:
    by_epochs = arguments.get("epochs", 0) * arguments.get("steps_per_epoch", 0)
    length = arguments.get("total_steps") or by_epochs
    if 0 < length < horizon:
        raise ConfigError(
            f"OneCycleLR would end after {length} of the run's {horizon} steps, and cannot go on. "
            "Leave its length out, and it is filled in."
        )


def _check_room_for_decay(target: Any, arguments: dict[str, Any]) -> None:
    total, warmup = arguments["num_training_steps"], arguments["num_warmup_steps"]
    # Polynomial decay would divide by zero after the last step, and WSD would jump.
    polynomial = target.__name__ == "get_polynomial_decay_schedule_with_warmup"
    decay = 1 if polynomial else arguments.get("num_decay_steps")
    if decay and warmup + decay > total:
        raise ConfigError(
            f"A warm-up of {warmup} steps and a decay of {decay} do not fit in {total} steps. "
            "Shorten the warm-up or the decay."
        )
