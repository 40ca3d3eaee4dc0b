"""Has a job save before submitit requeues it. By itself, submitit exits in the middle of a step."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trainer.utils.console import log


@contextmanager
def saving_before_requeue(has_ended: Callable[[], bool]) -> Iterator[None]:
    """Turns submitit's signal, SIGUSR2, into a stop, and hands it on afterwards."""
    if not _is_submitit_job():
        yield
        return
    from submitit.core.utils import UncompletedJobError

    number, heard = signal.SIGUSR2, []

    def stop(*_: Any) -> None:
        heard.append(number)
        signal.raise_signal(signal.SIGTERM)

    requeue: Any = signal.signal(number, stop)
    try:
        yield
    finally:
        signal.signal(number, requeue)
    if heard and not has_ended():
        try:
            requeue(number, None)  # which exits
        except UncompletedJobError as refusal:
            log.warning("%s Raise hydra.launcher.max_num_timeout, or continue the sweep.", refusal)


def _is_submitit_job() -> bool:
    """Any process that a job starts has submitit's variables, but only the job has its handler."""
    if "SUBMITIT_EXECUTOR" not in os.environ or not hasattr(signal, "SIGUSR2"):
        return False
    return str(getattr(signal.getsignal(signal.SIGUSR2), "__module__", "")).startswith("submitit")
