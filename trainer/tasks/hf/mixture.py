"""The splits of a mixture, joined from one `Splits` for each source."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, permutations
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cache import cached, digest
from trainer.data.mixture import MixedRows, MixtureViewer
from trainer.data.rows import ColumnRequest, Row
from trainer.data.table import Table
from trainer.errors import ConfigError
from trainer.tasks.hf.dataset import Splits
from trainer.tasks.hf.preparation import PREPARATION_VERSION
from trainer.tasks.hf.preprocessor import Preprocessor
from trainer.tasks.hf.sources import SourceTasks
from trainer.tasks.mix import errors_naming, joined_fingerprint
from trainer.utils.console import log


class MixedTokenRows(MixedRows):
    """It has those members of `TokenRows` that tasks read."""

    @property
    def facts(self) -> dict[str, Any]:
        """What the sources have in common, such as their classes."""
        return dict(next(iter(self.sources.values())).facts)

    @property
    def targets(self) -> np.ndarray | None:
        targets = [rows.targets for rows in self.sources.values()]
        return None if targets[0] is None else np.concatenate(targets)

    def checksum(self) -> str:
        return digest({name: rows.checksum() for name, rows in self.sources.items()})

    def place(self, index: int) -> str:
        name, own = self.locate(index)
        return str(self.sources[name].place(own))


@dataclass(eq=False, kw_only=True)
class MixedSplits(Splits):
    """Files that the task names itself, as `trainer eval` may, are read as in any other run."""

    mix: SourceTasks

    @classmethod
    def around(cls, own: Splits, mix: SourceTasks) -> "MixedSplits":
        return cls(**{field.name: getattr(own, field.name) for field in fields(own)}, mix=mix)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._mixed: dict[str, MixedTokenRows | None] = {}

    def rows(self, split: str) -> Any:
        if split != "train" and (split != "val" or self.val is not None):
            return super().rows(split)
        if split not in self._mixed:
            self._mixed[split] = self._join(split)
        return self._mixed[split]

    def preprocessors(self) -> list[Preprocessor]:
        return [task.preprocessor for task in self.mix.tasks.values()]

    def largest_id(self) -> int:
        of_sources = (task.splits.largest_id() for task in self.mix.tasks.values())
        return max(super().largest_id(), *of_sources)

    def fingerprint(self) -> dict[str, str]:
        return joined_fingerprint({name: each.fingerprint() for name, each in self._parts.items()})

    def source_checksum(self) -> str | None:
        return digest([task.splits.source_checksum() for task in self.mix.tasks.values()])

    def describe(self) -> dict[str, str]:
        lines = defaultdict(list)
        for name, splits in self._parts.items():
            for label, text in splits.describe().items():
                lines[label].append(f"{name}: {text}")
        return {label: "\n".join(texts) for label, texts in lines.items()} | super().describe()

    def viewer(self, rows: MixedRows) -> MixtureViewer:
        tasks = self.mix.tasks
        viewers = {name: tasks[name]._rows_for_show(own) for name, own in rows.sources.items()}
        return MixtureViewer(rows, viewers)

    def _join(self, split: str) -> MixedTokenRows | None:
        found = {}
        for name, splits in self._parts.items():
            with errors_naming(splits.section):
                if rows := splits.rows(split):
                    found[name] = rows
        if split == "val":
            _warn_of_shared_files(list(self._parts.values()))
        if not self._restored:
            self.held_out = {name: splits.held_out for name, splits in self._parts.items()}
        weights = {name: self.mix.sources[name].weight for name in found}
        lengths = {name: rows.lengths for name, rows in found.items()}
        tokens = {name: int(each.sum()) for name, each in lengths.items()}
        return MixedTokenRows(found, weights, tokens, lengths) if found else None

    @cached_property
    def _parts(self) -> dict[str, Splits]:
        """Each source's splits, once they agree on what all training rows have to say."""
        parts = {name: task.splits for name, task in self.mix.tasks.items()}
        for splits in parts.values():
            with errors_naming(splits.section):
                splits.preprocessor.check_model()
        facts = self._restored or _survey_together(list(parts.values()))
        for name, splits in parts.items():
            if self._restored:
                splits.restore({**facts, "held_out": facts["held_out"].get(name)})
            if facts and _surveys(splits.preprocessor):
                splits.shared_facts = facts
                splits.preprocessor.adopt(facts)
        return parts


def _warn_of_shared_files(sources: list[Splits]) -> None:
    """Each source has compared its own two splits."""
    train = {each: _files_read(each, "train") for each in sources}
    val = {each: _files_read(each, "val") for each in sources}
    for scored, trained in permutations(sources, 2):
        if both := val[scored] & train[trained]:
            log.warning(
                "%s is in both %s.train and %s.val, so the validation scores include rows that "
                "were trained on.",
                *(min(both), trained.section, scored.section),
            )


def _files_read(splits: Splits, split: str) -> set[Path]:
    table = splits._tables.get(split)
    return {path.resolve() for path in table.files} if table else set()


def _surveys(preprocessor: Preprocessor) -> bool:
    return type(preprocessor).survey is not Preprocessor.survey


def _survey_together(sources: list[Splits]) -> Mapping[str, Any]:
    """What a survey finds in the training rows of all sources, such as one set of classes."""
    alike = defaultdict(list)
    for splits in sources:
        if _surveys(splits.preprocessor):
            alike[type(splits.preprocessor), len(splits.preprocessor.columns)].append(splits)
    facts: dict[str, Any] = {}
    for group in alike.values():
        for name, value in _survey(group).items():
            if facts.setdefault(name, value) != value:
                raise ConfigError(
                    f"{group[0].section} reads another number of columns than an earlier source, "
                    f"and has other {name}. Give every source as many columns."
                )
    return facts


def _survey(sources: list[Splits]) -> dict[str, Any]:
    """The first source's preprocessor sees the rows of them all, each read by its own columns."""
    readings, key = [], []
    for splits in sources:
        reader, table = splits.preprocessor, Table(splits.train, f"{splits.section}.train")
        request = ColumnRequest(reader.columns, splits.header, documents=reader.reads_documents)
        request.rows_in_documents, request.all_cells = True, reader.reports_unused_columns
        readings.append(_rows_of(splits, table, request))
        form = [type(reader).__name__, reader.columns, reader.optional_columns]
        key.append([table.identity, splits.header, form, reader.cache_key(None)])

    def prepare(folder: Path) -> None:
        facts = sources[0].preprocessor.survey(chain(*readings), folder, None)
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = cached(f"survey-{digest([PREPARATION_VERSION, key])}", prepare)
    return dict(json.loads((folder / "facts.json").read_text()))


def _rows_of(splits: Splits, table: Table, request: ColumnRequest) -> Iterator[Row]:
    with errors_naming(splits.section):
        yield from table.rows(request)
