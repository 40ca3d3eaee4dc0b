"""How a config differs from the one that a run was saved with."""

import json
from collections.abc import Mapping
from typing import Any

from trainer.config.roles import OlderRuns, Role, TaskDeclaration
from trainer.config.schema import Config, flatten, has_role, marked_with


def values_of_older_runs(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, what the newer settings are taken to be where a saved config lacks them."""
    of_task = TaskDeclaration.of_section(config.get("task")).older_runs
    marks = marked_with(OlderRuns) | {f"task.{name}": mark for name, mark in of_task.items()}
    return {key: mark.value for key, mark in marks.items()}


class Changes(dict[str, tuple[Any, Any]]):
    """The settings that differ, each with its old and its new value."""

    @classmethod
    def between(cls, saved: Mapping[str, Any], config: Config) -> "Changes":
        old, new = (values_of_older_runs(saved) | flatten(each) for each in (saved, config.saved()))
        return cls(
            (key, (old.get(key), new.get(key)))
            for key in new | old
            if old.get(key) != new.get(key) and not has_role(key, Role.LAUNCH_ONLY)
        )

    def touch(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self)

    def affecting_result(self) -> list[str]:
        return [key for key in self if not has_role(key, Role.EXECUTION)]

    def lines(self) -> list[str]:
        return [
            f"{key}: " + " -> ".join(json.dumps(each, ensure_ascii=False) for each in values)
            for key, values in self.items()
        ]
