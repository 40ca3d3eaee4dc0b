"""Picks the device that this rank computes on."""

import sys

import torch

from trainer.errors import ConfigError


def device_type(name: str) -> str:
    """The type of device that the setting `device` stands for, in a run of one process."""
    if name != "auto":
        return torch.device(name).type
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: in tensors on a GPU, or else in all.

    It is 0 on the CPU of Windows, which does not tell without a further library.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It keeps no peak, but seldom gives memory back.
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return 0
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_in_use(device: torch.device) -> int:
    """A GPU's peak, as little is held between two steps. On a CPU, what the process holds now."""
    if device.type != "cpu":
        return peak_memory(device)
    import psutil

    return psutil.Process().memory_info().rss


def forget_peak_memory(device: torch.device) -> None:
    """A notebook's earlier run may have needed more of the GPU than the next one will."""
    if device.type == "cuda" and torch.cuda.max_memory_allocated(device):
        torch.cuda.reset_peak_memory_stats(device)


def choose_device(name: str, local_rank: int | None = None, gpus_per_task: int = 0) -> torch.device:
    """`local_rank` is this rank's number on its node, if it is one of several."""
    if name == "auto":
        name = device_type(name)
        if name == "mps" and local_rank is not None:
            name = "cpu"
    device = torch.device(name)
    if device.type == "mps" and not (torch.backends.mps.is_available() and local_rank is None):
        raise ConfigError("device=mps needs an Apple GPU and one process. Use device=cpu.")
    if device.type != "cuda":
        return device
    if local_rank is not None and device.index is not None:
        raise ConfigError(f"device={name} would put every process on one GPU. Use device=cuda.")
    index, count = device.index or local_rank or 0, torch.cuda.device_count()
    if gpus_per_task and count == gpus_per_task:  # The rank sees only its own.
        index = 0
    if index >= count:
        raise ConfigError(
            f"This run needs GPU number {index}, and torch {torch.__version__} sees {count} GPUs. "
            "Use device=cpu or fewer processes, or check the driver and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
