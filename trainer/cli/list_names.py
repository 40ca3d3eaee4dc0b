"""`trainer list`: every name that can be chosen, with its source and its arguments."""

import inspect
import shutil
import textwrap

from trainer.config.context import ConfigContext
from trainer.config.hydra_adapter import ConfigFiles
from trainer.errors import ConfigError
from trainer.registry import OPTIMIZERS, SCHEDULERS, TASKS, Entry
from trainer.schedulers.build import resolve_scheduler
from trainer.utils.formatting import shown
from trainer.utils.instantiate import allow_local_imports
from trainer.utils.validation import parameters_of

REGISTRIES = {"optim": OPTIMIZERS, "sched": SCHEDULERS, "task": TASKS}


def list_names(group: str | None, context: ConfigContext) -> None:
    allow_local_imports()
    files = ConfigFiles(context)
    for name in [group] if group else REGISTRIES:
        _print(f"{name}=OPTION: {', '.join(files.options(name))}", indent=0)
        print(f"\n{name}.name=NAME, with its arguments as {name}.KEY=VALUE:")
        seen = set()
        for entry in REGISTRIES[name].entries():
            # A name that an earlier source has too needs its own source in front.
            label = f"{entry.source}:{entry.name}" if entry.name in seen else entry.name
            seen.add(entry.name)
            _print(f"{label} ({entry.source})", indent=2)
            _print(_arguments(entry, name) or "no arguments", indent=6)
        for alias, meant in REGISTRIES[name].aliases.items():
            _print(f"{alias} = {meant}", indent=2)
        print()
    if not group:
        for name in ("amp", "parallel", "accum", "experiment"):
            _print(f"{name}=OPTION: {', '.join(files.options(name))}", indent=0)


def _arguments(entry: Entry, group: str) -> str:
    if group == "sched":
        try:
            entry = resolve_scheduler(f"{entry.source}:{entry.name}")
        except ConfigError as refusal:
            return str(refusal)
    parameters = parameters_of(entry.target).values()
    return " ".join(_as_typed(p) for p in parameters if p.name not in ("params", "optimizer"))


def _as_typed(parameter: inspect.Parameter) -> str:
    """A number keeps all its digits and its point, which shows that it need not be whole."""
    name, default = parameter.name, parameter.default
    if default is parameter.empty:
        return name
    return f"{name}={default if isinstance(default, float) else shown(default)}"


def _print(text: str, indent: int) -> None:
    width, first = shutil.get_terminal_size().columns, " " * indent
    print(textwrap.fill(text, width, initial_indent=first, subsequent_indent=first or "  "))
