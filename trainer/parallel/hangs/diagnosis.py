"""What each rank is doing when a run hangs, and which of them the others wait for."""

import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field

from trainer.utils.formatting import counted, first_few

DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
# A thread whose innermost frame is in one of these modules is in a collective.
COLLECTIVES = (
    "torch.distributed.",
    "torch.nn.parallel.",
    "trainer.parallel.world",
    "trainer.utils.torch_compat",
)
FRAMES_SHOWN = 20
STACKS_SHOWN = 3
NO_STORE = (
    "The store through which the processes talk gave no answer. It lives in process 0 under srun, "
    "and in the first node's agent under torchrun, so that one is stopped or has lost its node."
)


@dataclass(frozen=True)
class RankState:
    host: str
    doing: str | None  # It is `None` once the rank has left the run.
    stack: str = ""
    collectives: dict[str, int] = field(default_factory=dict)  # How many it has begun, by group.


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "".join(traceback.format_stack(frame, FRAMES_SHOWN)).rstrip() if frame else ""


def is_in_collective(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(COLLECTIVES)


def is_being_debugged() -> bool:
    return any(
        str(frame.f_globals.get("__name__")).partition(".")[0] in DEBUGGERS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
        # An editor's debugger has threads of its own, which are there even when it is idle.
        if "pydevd" not in frame.f_code.co_filename or "wait_suspend" in frame.f_code.co_name
    )


def diagnose(states: Mapping[int, RankState], size: int) -> tuple[str, str]:
    """The cause in a sentence or two, and the stacks that show it. A silent rank has no state."""
    if silent := [rank for rank in range(size) if rank not in states]:
        cause = (
            f"{_processes(silent)} gave no answer, as happens when a process is stopped, is stuck "
            "in native code that keeps the GIL, or has lost its node."
        )
        return cause, ""
    present = [rank for rank, state in states.items() if state.doing]
    stuck = [rank for rank in states if not _is_ahead(states[rank], states)]
    if len(stuck) == size:  # Nobody waits, so one that has finished is not at fault.
        stuck = present
    if not stuck:
        cause = "The processes wait for each other in different collectives."
        return cause, _stacks(present, states, size)
    sentences = [_what_it_does(rank, states[rank], size) for rank in stuck[:STACKS_SHOWN]]
    if len(stuck) > STACKS_SHOWN:
        sentences.append(f"So are {len(stuck) - STACKS_SHOWN} more.")
    if waiting := len(set(present) - set(stuck)):
        sentences.append(f"{counted(waiting, 'other')} only waited.")
    return " ".join(sentences), _stacks(stuck, states, size)


def name_of(rank: int, host: str, size: int) -> str:
    return "The process" if size == 1 else f"Process {rank} on {host}"


def _is_ahead(own: RankState, states: Mapping[int, RankState]) -> bool:
    """Whether it has begun a collective that another has not, and so can only wait."""
    return any(
        count > other.collectives.get(group, count)
        for other in states.values()
        for group, count in own.collectives.items()
    )


def _what_it_does(rank: int, state: RankState, size: int) -> str:
    name = name_of(rank, state.host, size)
    return f"{name} is stuck {state.doing}." if state.doing else f"{name} has left the run."


def _stacks(ranks: list[int], states: Mapping[int, RankState], size: int) -> str:
    return "\n\n".join(
        f"{name_of(rank, states[rank].host, size)} is here:\n{states[rank].stack}"
        for rank in ranks[:STACKS_SHOWN]
        if states[rank].stack
    )


def _processes(ranks: list[int]) -> str:
    listed = first_few([str(rank) for rank in ranks], 8)
    return f"Process {listed}" if len(ranks) == 1 else f"Processes {listed}"
