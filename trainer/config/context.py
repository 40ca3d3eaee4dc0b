"""What a config depends on besides its words: the user's files, and the facts of this launch."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.config.layers import assign
from trainer.config.overrides import escape


@dataclass(frozen=True)
class ConfigContext:
    config_dirs: tuple[str, ...] = ()
    config_path: str | None = None
    config_name: str | None = None
    # By dotted key, values that no file or word changes, such as hydra.job.num.
    facts: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, given: "ContextOrDirs") -> "ConfigContext":
        return given if isinstance(given, ConfigContext) else cls(tuple(map(str, given)))

    @classmethod
    def in_folder(cls, run: Path) -> "ConfigContext":
        """For a saved config, of a run that is now in this folder."""
        return cls().with_output_dir(run)

    @property
    def has_files(self) -> bool:
        return bool(self.config_dirs or self.config_path or self.config_name)

    def flags(self) -> list[str]:
        """What a command line needs in order to find the same files."""
        pairs = [("--config-path", self.config_path), ("--config-name", self.config_name)]
        pairs += [("--config-dir", folder) for folder in self.config_dirs]
        return [part for flag, value in pairs if value for part in (flag, value)]

    def with_facts(self, facts: Mapping[str, Any]) -> "ConfigContext":
        return replace(self, facts={**self.facts, **facts})

    def with_output_dir(self, run: Path) -> "ConfigContext":
        return self.with_facts({"hydra.runtime.output_dir": str(run.resolve())})

    def lay_facts_over(self, values: dict[str, Any]) -> None:
        for key, value in self.facts.items():
            assign(values, key, escape(copy.deepcopy(value)))


ContextOrDirs = ConfigContext | Sequence[str | Path]
