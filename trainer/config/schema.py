"""The config as frozen, checked values. Everything below the command line reads these."""

import dataclasses
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from trainer.errors import ConfigError, did_you_mean
from trainer.utils.validation import Count, NotNegative, Positive, Rule, Whole, coerce

# eval.mode, for the shipped metrics.
DIRECTIONS = {
    **dict.fromkeys(("loss", "bpc", "perplexity"), "min"),
    **dict.fromkeys(("accuracy", "f1", "mcc", "pearson", "spearman"), "max"),
}

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds_in(duration: str) -> float:
    """The length of a duration such as 3h30m; 0 if it is none."""
    part = r"(\d+(?:\.\d+)?) ?([dhms]) ?"
    if not re.fullmatch(f"(?:{part})+", duration):
        return 0.0
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(part, duration))


def _is_device(name: str) -> bool:
    return bool(re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name))


Duration = Annotated[str, Rule("a duration such as 90s, 15m or 3h30m", seconds_in)]
Decay = Annotated[float, Rule("a number between 0 and 1", lambda value: 0 < value < 1)]
Seed = Annotated[int, Rule("a whole number from 0 to 2^32 - 1", lambda value: 0 <= value < 2**32)]
Device = Annotated[str, Rule("auto, cpu, mps, cuda or cuda:N", _is_device)]
Tracker = Literal["tensorboard", "mlflow"]

# These say where one process ends, and nothing about the run. A resume does not inherit them.
OF_THE_LAUNCH = ("train.stop_after", "train.time_limit")


@dataclass(frozen=True)
class Train:
    steps: Count | None
    epochs: Positive | None
    batch_size: Count
    clip_norm: Positive | None
    stop_after: Count | None
    time_limit: Duration | None
    workers: Whole
    ema: Decay | None
    max_skipped: Count

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise ConfigError("The run needs a length. Give train.steps or train.epochs.")


@dataclass(frozen=True)
class Eval:
    every: Count | Literal["auto", "epoch"] | None
    patience: Count | None
    monitor: str | None
    mode: Literal["min", "max"] | None
    batch_size: Count | None

    def __post_init__(self) -> None:
        if self.patience and self.every is None:
            raise ConfigError("eval.patience needs evaluations during the run. Set eval.every.")


@dataclass(frozen=True)
class Saving:
    every: Count | Duration | None
    keep: Count


@dataclass(frozen=True)
class Log:
    every: Count
    to: list[Tracker]


@dataclass(frozen=True)
class Amp:
    name: Literal["fp32", "bf16", "fp16", "auto"]
    init_scale: Positive = 65536.0
    growth_interval: Count = 2000


@dataclass(frozen=True)
class Parallel:
    name: Literal["auto", "single", "ddp", "fsdp", "dp"]
    nproc: Count | None = None
    find_unused: bool = False
    per_block: bool = True


@dataclass(frozen=True)
class Accum:
    name: Literal["auto", "none", "fixed"]
    steps: Count = 1
    max_tokens: Count | None = None
    pass_cost: NotNegative | None = None


@dataclass(frozen=True)
class Config:
    seed: Seed
    device: Device
    compile: bool
    run_dir: str | None
    resume: str | None
    init_from: str | None
    task: dict[str, Any]
    optim: dict[str, Any]
    sched: dict[str, Any]
    amp: Amp
    parallel: Parallel
    accum: Accum
    train: Train
    eval: Eval
    checkpoint: Saving
    log: Log
    callbacks: dict[str, Any]

    def saved(self) -> dict[str, Any]:
        """The plain values for config.yaml, which holds no path to its own folder."""
        values = dataclasses.asdict(self)
        del values["run_dir"], values["resume"]
        for key, options in _ONLY_WITH.items():
            section, name = key.split(".")
            if values[section]["name"] not in options:
                del values[section][name]
        return values


# Settings that only some options of their group read.
_ONLY_WITH = {
    "amp.init_scale": ("fp16",),
    "amp.growth_interval": ("fp16",),
    "parallel.nproc": ("ddp", "fsdp", "auto"),
    "parallel.find_unused": ("ddp", "auto"),
    "parallel.per_block": ("fsdp",),
    "accum.steps": ("fixed",),
    "accum.max_tokens": ("auto",),
    "accum.pass_cost": ("auto",),
}

# Where users of other frameworks look for a setting first.
_MEANT = {
    "lr": "optim.lr",
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
    "optimizer": "optim",
    "scheduler": "sched",
    "precision": "amp",
    "output_dir": "run_dir",
    "max_steps": "train.steps",
    "num_workers": "train.workers",
    "warmup_steps": "sched.num_warmup_steps",
    "gradient_accumulation_steps": "accum=fixed accum.steps",
}


def read_config(values: Mapping[str, Any]) -> Config:
    """Checks every key, type and range that needs no task, optimizer or scheduler."""
    config: Config = _read(Config, values, "", list(flatten(values)))
    for key, options in _ONLY_WITH.items():
        section, name = key.split(".")
        if name in values[section] and values[section]["name"] not in options:
            raise ConfigError(
                f"{key} has no effect with {section}={values[section]['name']}. "
                f"Add {section}={options[0]}, or remove it."
            )
    return config


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _read(section: Any, values: Any, prefix: str, given: list[str]) -> Any:
    types = typing.get_type_hints(section, include_extras=True)
    if not isinstance(values, Mapping):
        example = f"{prefix}{next(iter(types))}=..."
        raise ConfigError(f"{prefix[:-1]} is a section, not a value. Set its keys, as in {example}")
    checked = {}
    for key, value in values.items():
        if key not in types:
            raise ConfigError(_unknown(prefix, str(key), value, list(types), given))
        if dataclasses.is_dataclass(types[key]):
            checked[key] = _read(types[key], value, f"{prefix}{key}.", given)
        elif prefix + key == "log.to" and not isinstance(value, list):
            checked[key] = coerce([] if value is None else [value], types[key], prefix + key)
        else:
            checked[key] = coerce(value, types[key], prefix + key)
    for field in dataclasses.fields(section):
        if field.name not in checked and field.default is dataclasses.MISSING:
            raise ConfigError(f"{prefix}{field.name} cannot be removed. Give it a value, or null.")
    return section(**checked)


def _unknown(prefix: str, key: str, value: Any, known: list[str], given: list[str]) -> str:
    if "." in key:
        first, _, rest = key.partition(".")
        return f"In YAML, {key} is written with nesting: `{first}:`, and `{rest}:` indented below."
    inner = next(iter(flatten(value)), None) if isinstance(value, Mapping) else None
    whole = prefix + key + (f".{inner}" if inner else "")
    last = whole.rpartition(".")[2]
    elsewhere = [each for each in given if each != whole and each.rpartition(".")[2] == last]
    meant = _MEANT.get(last) or next(iter(elsewhere), None)
    hint = f" Did you mean {meant}?" if meant else did_you_mean(key, known, prefix)
    where = f"Under {prefix[:-1]} there are" if prefix else "At the top there are"
    return f"Unknown setting {whole}.{hint} {where}: {', '.join(known)}."
