"""The command line: picks the command, and turns its ending into an exit status.

Nothing heavy is imported here, so that --help and a misspelt key answer at once.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from trainer.cli.parsers import parse
from trainer.errors import TrainerError, TrainingFailed
from trainer.utils.console import console, messages, show


def main() -> NoReturn:
    try:
        status = execute(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        console.show_cursor()
        show("Interrupted. The checkpoints that were complete are whole.")
        os._exit(128 + signal.SIGINT)  # at once, without waiting for a write or a worker
    except BrokenPipeError:  # such as `trainer list | head`
        os._exit(128 + 13)
    sys.exit(status)


def execute(argv: Sequence[str]) -> int:
    """Runs one command and returns its exit status. The user's own exceptions pass through."""
    started = time.time()
    try:
        with messages(quiet=os.environ.get("RANK", "0") != "0"):
            arguments = parse(argv)
            arguments.started = started
            return int(arguments.command(arguments) or 0)
    except (TrainerError, TrainingFailed) as error:
        show(f"Error: {error}", "red")
        return 2 if isinstance(error, TrainerError) else 1
