"""The columns that settings name: those that only some rows have, and those that go unread."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.data.rows import Column, MissingColumn, Row, fold
from trainer.errors import ConfigError, did_you_mean
from trainer.utils.formatting import counted, listed, shown

# In instruction data these are part of what the model is meant to read.
PARTS_OF_A_PROMPT = ("instruction", "input", "context")
PARTS_OF_A_CHAT = {"system": "system", "system_prompt": "system"}
PARTS_OF_A_CHAT |= {"tools": "tools", "functions": "tools"}
NO_COLUMN = "\0"
OTHER_CONTENT = ("history", "documents", "reasoning", "reasoning_content", "thinking")


class OptionalColumn(NamedTuple):
    name: str
    setting: str
    is_named: bool = True  # The user gave the name, so some row must have the column.
    is_for_training: bool = False  # Rows that are only scored may then lack it all the same.

    def of(self, row: Row) -> Any:
        if self.name in row.cells:
            return row.cells[self.name]
        wanted = fold(self.name)
        return next((cell for name, cell in row.cells.items() if fold(name) == wanted), None)


def prompt_columns(prompt: str | Sequence[str]) -> tuple[Column, list[OptionalColumn]]:
    """The first column of task.prompt, and the others, which a row may lack."""
    names = [prompt] if isinstance(prompt, str) else list(prompt)
    if not names:
        raise ConfigError("task.prompt is empty. Give the name of a column.")
    first, *others = names
    return Column(first, "task.prompt"), [OptionalColumn(name, "task.prompt") for name in others]


def chat_column(key: str, name: str | None, taken: Sequence[str]) -> OptionalColumn:
    """The column that task.KEY names. By default it is KEY, unless another setting reads that."""
    if name is not None:
        return OptionalColumn(name, f"task.{key}")
    return OptionalColumn(NO_COLUMN if key in map(fold, taken) else key, f"task.{key}", False)


def check_named_columns(read: Sequence[Column], header: list[str] | None) -> None:
    for number, (name, setting) in enumerate(read):
        if not name.strip():
            raise ConfigError(f"{setting} is empty. Give the name of a column.")
        for earlier in read[:number]:
            if earlier.name == name:
                raise ConfigError(f"{earlier.setting} and {setting} both name the column {name!r}.")
        if header is not None and fold(name) not in map(fold, header):
            raise ConfigError(
                f"{setting} is {name!r}, which is not among task.columns ({', '.join(header)}). "
                f"Name every column of the file in order, and set {setting} to one of them. "
                "For a file that has a header, set task.columns=null."
            )


class ColumnUse:
    """Sees the rows of a split, and then says which columns are missing or go unused."""

    def __init__(self, required: Sequence[Column], optional: Sequence[OptionalColumn]) -> None:
        self.optional = optional
        self.read = [*required, *(Column(each.name, each.setting) for each in optional)]
        self.filled: Counter[str] = Counter()

    def add(self, row: Row) -> None:
        for name, cell in row.cells.items():
            self.filled[name] += 0 if is_empty(cell) else 1

    def missing(self) -> list[OptionalColumn]:
        found = set(map(fold, self.filled))
        return [each for each in self.optional if each.is_named and fold(each.name) not in found]

    def check(self, key: str) -> None:
        for name, setting, _, is_for_training in self.missing():
            if is_for_training and not key.endswith(".train"):
                continue
            raise MissingColumn(
                f"{key}: there is no column {name!r}. The columns are {listed([*self.filled])}."
                f"{did_you_mean(name, self.filled)} Set {setting} to one of them."
            )

    def unused(self, advise: bool) -> tuple[list[str], list[str]]:
        """Warnings about columns that look like content, and a note that names the others."""
        read = {fold(column.name) for column in self.read}
        warnings, others = [], []
        for name, count in self.filled.items():
            if not count or fold(name) in read:
                continue
            if advice := self._how_to_use(name):
                fact = f"the column {name!r} is not used, but is filled in {counted(count, 'row')}."
                warnings.append(f"{fact} {advice}" if advise else fact)
            else:
                others.append(name)
        return warnings, [f"columns that are not used: {listed(others)}"] if others else []

    def _how_to_use(self, name: str) -> str | None:
        prompt = [column.name for column in self.read if column.setting == "task.prompt"]
        if prompt and fold(name) in PARTS_OF_A_PROMPT:
            names = [name, *prompt] if fold(name) == "instruction" else [*prompt, name]
            return f"To add it to the prompt, set 'task.prompt={shown(names)}'."
        if key := PARTS_OF_A_CHAT.get(fold(name)):
            if any(column.setting == f"task.{key}" for column in self.read):
                return f"To use it, set 'task.{key}={shown(name)}'."
            return f"To add it to the prompt, set 'task.prompt={shown([name, *prompt])}'."
        if fold(name) in (*OTHER_CONTENT, *PARTS_OF_A_PROMPT):
            return "To use it, make it part of the columns that are read."
        return None


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]")
    return cell is None or cell == []
