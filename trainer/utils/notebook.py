"""Progress in a Jupyter cell, which cannot move a cursor but can replace one of its outputs."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from rich.console import Console

IN_NOTEBOOK = Console().is_jupyter
# A kernel sets these for the processes that it starts, which would take its cell for a terminal.
STARTED_BY_NOTEBOOK = (os.environ.get("TERM"), os.environ.get("PAGER")) == ("xterm-color", "cat")
# A process of parallel.nproc writes its lines to the file that this names, for the kernel to show.
RELAY = "TRAINER_PROGRESS_FILE"
HAS_CELL = IN_NOTEBOOK or RELAY in os.environ
BAR_WIDTH = 20


def text_bar(done: int, total: int) -> str:
    filled = BAR_WIDTH * min(done, total) // max(total, 1)
    return "█" * filled + "░" * (BAR_WIDTH - filled)


class CellLine:
    """A line that is rewritten in place. Those that are open together share one output."""

    _shown: ClassVar[dict["CellLine", str]] = {}
    _output: ClassVar[Any] = None

    def show(self, text: str) -> None:
        if self._shown.get(self, "") != text:
            self._shown[self] = text
            self._draw()

    def close(self, stays: bool = False) -> None:
        """If it `stays`, the output is left as it is for good."""
        if self._shown.pop(self, None) is not None and not stays:
            self._draw()
        if not self._shown:
            CellLine._output = None

    def _draw(self) -> None:
        text = "\n".join(self._shown.values())
        if not IN_NOTEBOOK:
            with suppress(OSError):  # It is replaced whole, as the kernel may read at any moment.
                (draft := Path(f"{os.environ[RELAY]}.draft")).write_text(text, encoding="utf-8")
                draft.replace(os.environ[RELAY])
        elif CellLine._output:
            CellLine._output.update({"text/plain": text}, raw=True)
        else:
            from IPython.display import display

            CellLine._output = display({"text/plain": text}, raw=True, display_id=True)
