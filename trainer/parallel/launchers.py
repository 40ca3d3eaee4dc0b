"""This process's rank, from the variables of the launcher that started it."""

import os
import re
from dataclasses import dataclass

from trainer.errors import ConfigError

# Set for the processes of parallel.nproc, which meet through a file and so need no port.
RENDEZVOUS = "TRAINER_RENDEZVOUS"
# They also get a file in which to tell their launcher of a hang.
HANG_REPORT = "TRAINER_HANG_REPORT"


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    rendezvous: str  # It is written as torch.distributed's init_method.
    threads: int | None = None  # Its share of the cores, unless the launcher has set one.
    gpus_per_task: int = 0  # If the rank sees just so many GPUs, srun has bound them to it.


def launcher_rank() -> RankInfo | None:
    """`None` without a launcher. torchrun's variables come first, as srun may start torchrun."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        return RankInfo(rank, size, _number("LOCAL_RANK"), os.environ.get(RENDEZVOUS, "env://"))
    # SLURM_NTASKS would not do: a batch script has it too, and so does an interactive shell.
    if _number("SLURM_STEP_NUM_TASKS") > 1 and "SLURM_PTY_PORT" not in os.environ:
        return _under_srun()
    return None


def _under_srun() -> RankInfo:
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    # Jobs that share a node must not share a port. These lie below those that Linux hands out.
    port = 20000 + (_number("SLURM_JOB_ID") * 101 + _number("SLURM_STEP_ID")) % 10000
    return RankInfo(
        rank=_number("SLURM_PROCID"),
        size=_number("SLURM_STEP_NUM_TASKS"),
        local_rank=_number("SLURM_LOCALID"),
        rendezvous=f"tcp://{host}:{_number('MASTER_PORT') or port}",
        threads=None if "OMP_NUM_THREADS" in os.environ else _number("SLURM_CPUS_PER_TASK") or 1,
        gpus_per_task=_gpus_per_task(),
    )


def _gpus_per_task() -> int:
    """From --gpus-per-task=[TYPE:]N[,...]. The other ways to bind GPUs give each task one."""
    asked = re.findall(r"(?:^|[,:=])(\d+)(?=,|$)", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    bindings = ("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")
    return sum(map(int, asked)) or int(any(each in os.environ for each in bindings))


def first_host(nodes: str) -> str:
    """The first name in one of SLURM's node lists.

    >>> first_host("rack[2-3]-gpu[07,09-12],login")
    'rack2-gpu07'
    """
    if host := re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]:
        return host
    raise ConfigError("srun gave no list of nodes. Set MASTER_ADDR to the first task's host.")


def _number(variable: str) -> int:
    text = os.environ.get(variable) or "0"
    if not text.isdecimal():
        raise ConfigError(f"The variable {variable} must be a whole number, not {text!r}.")
    return int(text)
