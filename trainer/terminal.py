"""Progress on stderr: a live bar on a terminal, plain lines anywhere else."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("trainer")

# Users' text is never read as markup, and lines are left whole so that commands can be pasted.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

SECONDS_BETWEEN_PLAIN_LINES = 10


@contextmanager
def progress(what: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows the progress of a side job. Yields a function to call with each amount done."""
    if console.is_terminal:
        label = TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True) as bar:
            job = bar.add_task(what, total=total)
            yield lambda amount: bar.advance(job, amount)
        return

    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s", what, f"{done / total:.0%}" if total else f"{done:,}")

    yield advance
