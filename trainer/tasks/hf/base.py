"""A pretrained model, optional LoRA, and rows from the user's files, tokenised once."""

import copy
import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.files.cache import cached, digest
from trainer.files.rows import Column, Request, Row, fold
from trainer.files.table import Table
from trainer.task import Sampling, Task
from trainer.tasks.hf.holdout import held_out
from trainer.tasks.hf.lora import Lora, adapter_weights
from trainer.tasks.hf.pretrained import Pretrained, quiet
from trainer.tasks.hf.tokens import TokenRows, Tokens, in_batches, write_tokens
from trainer.terminal import log, progress

# Part of every cache key: raise it whenever the same file would be prepared differently.
PREPARATION_VERSION = 1
DEFAULT_VAL_FRACTION = 0.1
SHORTEST_MAX_LENGTH = 4
NOTABLE_UNKNOWN_SHARE = 0.005
# Text beyond this is cut off before tokenising, where it would cost time and then be truncated.
CHARACTERS_PER_TOKEN = 200

Files = str | list[str]


class FineTuning(Task):
    """A subclass says which columns it reads, how they become tokens, and what the loss is."""

    model_kind: ClassVar[str]  # as in transformers.AutoModelFor...
    peft_kind: ClassVar[str]
    default_max_length: ClassVar[int] = 512

    def __init__(
        self,
        *,
        model: str,
        train: Files,
        val: Files | None,
        val_fraction: float | None,
        read: Sequence[Column],
        columns: list[str] | None,
        max_length: int | None,
        revision: str | None,
        lora: int | None,
        lora_alpha: float | None,
        lora_dropout: float | None,
        lora_targets: list[str] | None,
        gradient_checkpointing: bool,
        seed: int,
    ) -> None:
        if not model.strip():
            raise ConfigError("task.model is empty. Give a Hugging Face name or a folder.")
        if val is not None and val_fraction is not None:
            raise ConfigError("task.val_fraction has no effect with task.val. Remove one of them.")
        if max_length is not None and max_length < SHORTEST_MAX_LENGTH:
            raise ConfigError(f"task.max_length must be at least {SHORTEST_MAX_LENGTH}.")
        if lora is None and (lora_alpha, lora_dropout, lora_targets) != (None, None, None):
            raise ConfigError(
                "task.lora_alpha, task.lora_dropout and task.lora_targets have no effect without "
                "LoRA. Add a rank, such as task.lora=8."
            )
        if lora_targets == []:
            raise ConfigError("task.lora_targets is empty. Name some layers, or leave it out.")
        _check_columns(read, columns)
        self.pretrained = Pretrained(model, revision)
        self.sources = {"train": train, "val": val}
        self.val_fraction = DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        self.read, self.header = list(read), columns
        self.asked_max_length = max_length
        self.lora = None
        if lora is not None:
            self.lora = Lora(lora, lora_alpha or 2 * lora, lora_dropout or 0.0, lora_targets)
        self.gradient_checkpointing = gradient_checkpointing
        self.seed = seed

        self.restored: dict[str, Any] = {}
        self._splits: dict[str, TokenRows | None] = {}
        self._held_out: str | None = None  # a checksum of which rows of which files
        self._model_facts: dict[str, str] = {}
        self._model_files: dict[str, bytes] = {}

    # What a subclass supplies

    @abstractmethod
    def example(self, row: Row) -> Any:
        """The checked content of a row, for `tokenise`."""

    @abstractmethod
    def tokenise(self, examples: list[Any]) -> Tokens: ...

    @abstractmethod
    def predict_rows(self, model: Any, rows: list[Row], sampling: Sampling) -> list[dict[str, Any]]:
        """Fields for each row, whose values are those of `input_columns`."""

    @property
    def input_columns(self) -> list[Column]:
        """The columns that prediction needs."""
        return self.read[:-1] or self.read

    def check_model(self) -> None:
        """Refuses a config or tokenizer that cannot do this task, before any data is read."""

    def configure(self, config: Any) -> None:
        """Adapts the model's config to the data."""

    def finish_model(self, model: Any) -> None:
        """Runs on the transformers model, in eval mode and before LoRA."""

    def head_modules(self, model: Any) -> list[str]:
        """The modules that train in full under LoRA, besides those without pretrained weights."""
        return []

    def request(self) -> Request:
        return Request(self.read, self.header)

    def preparation_settings(self, split: str) -> Any:
        """What the prepared rows depend on besides files, columns, tokenizer and length."""
        return None

    def survey(self, split: str, rows: Iterator[Row], folder: Path) -> dict[str, Any]:
        """Sees every row before any is tokenised, and returns facts to keep with them."""
        return {}

    def tokenise_all(self, batches: Iterable[list[Any]]) -> Iterator[Tokens]:
        return map(self.tokenise, batches)

    # The model

    @property
    def tokenizer(self) -> Any:
        return self.pretrained.tokenizer

    @cached_property
    def max_length(self) -> int:
        limit = self.pretrained.positions
        if self.asked_max_length is None:
            return min(self.default_max_length, limit or self.default_max_length)
        if limit and self.asked_max_length > limit:
            raise ConfigError(
                f"task.max_length is {self.asked_max_length}, but {self.pretrained.name} takes at "
                f"most {limit} tokens. Lower it."
            )
        return self.asked_max_length

    @cached_property
    def pad_id(self) -> int:
        tokenizer = self.tokenizer
        ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
        return next(number for number in ids if number is not None)

    def build_model(self) -> nn.Module:
        self.check_model()
        config = copy.deepcopy(self.pretrained.config)
        self.configure(config)
        new: list[str] = []
        if self.restored and not self.lora:
            model = self.pretrained.empty_model(self.model_kind, config)
        else:
            if self.restored:
                self.pretrained.require(self.restored["base"])
            model, new = self.pretrained.load_model(self.model_kind, config)
        self._check_vocabulary(model)
        with quiet():
            self.finish_model(model.eval())
            if self.gradient_checkpointing:
                _checkpoint_activations(model)
        self._model_files = self.restored.get("files") or self.pretrained.files(model)

        revision = self.pretrained.commit if self.lora or not self.restored else None
        at = f" at revision {revision[:10]}" if revision else ""
        self._model_facts = {"pretrained": f"{self.pretrained.name}{at}, {type(model).__name__}"}
        untrained = list(dict.fromkeys(key.rpartition(".")[0] for key in new))
        if untrained:
            self._model_facts["new layers"] = ", ".join(untrained)
        if self.lora:
            whole = _outermost([*self.head_modules(model), *untrained])
            model = self.lora.wrap(model, self.peft_kind, whole, revision)
            self._model_facts["LoRA"] = f"rank {self.lora.rank}, alpha {self.lora.alpha:g}"
        return model.train()

    def _check_vocabulary(self, model: Any) -> None:
        size = getattr(model.get_input_embeddings(), "num_embeddings", None)
        used = [rows.facts["largest_id"] for rows in self._splits.values() if rows]
        if size and (largest := max([self.pad_id, *used])) >= size:
            raise DataError(
                f"task.model: the tokenizer of {self.pretrained.name} gives token {largest:,}, but "
                f"the model knows only {size:,}. Save it with its own tokenizer, or after "
                "resize_token_embeddings."
            )

    # The data

    def dataset(self, split: str) -> TokenRows | None:
        if split not in self._splits:
            if self.sources["val"] is not None:
                self._splits[split] = self.prepared(split)
            elif not self.val_fraction:
                self._splits[split] = self.prepared(split) if split == "train" else None
            else:
                self._hold_out()
        return self._splits[split]

    def lengths(self, split: str) -> Any:
        rows = self.dataset(split)
        return None if rows is None else rows.lengths

    def prepared(self, split: str) -> TokenRows:
        """All the rows of a split's files, from the cache if they are there."""
        source = self.sources[split]
        assert source is not None
        table = Table(source, f"task.{split}", "train" if split == "train" else "validation")
        self.check_model()
        settings = [
            [PREPARATION_VERSION, self.model_kind, self.max_length, self.header, self.read],
            [table.identity, self.pretrained.tokenizer_identity],
            self.preparation_settings(split),
        ]
        folder = cached(f"rows-{digest(settings)}", lambda to: self._prepare(split, table, to))
        rows = TokenRows.open(folder)
        for note in rows.facts["notes"]:
            # The same content may have been prepared under another name.
            for then, now in zip(rows.facts["files"], table.files, strict=True):
                note = note.replace(then, str(now), 1) if note.startswith(then) else note
            log.info("%s: %s", table.key, note)
        return rows

    def _prepare(self, split: str, table: Table, folder: Path) -> None:
        request, total, blank = self.request(), 0, 0

        # Reading is far quicker than tokenising, so a bad last row is reported without a wait.
        def checked() -> Iterator[Row]:
            nonlocal total, blank
            with progress(f"Checking {table.key}", None) as advance:
                for row in table.rows(request):
                    self.example(row)
                    total += 1
                    blank += any(map(_is_blank, row.values))
                    if total % 1000 == 0:
                        advance(1000)
                    yield row

        rows = checked()
        facts = self.survey(split, rows, folder)
        for _ in rows:
            pass
        if blank:
            request.note(f"{blank:,} of {total:,} rows have an empty text")

        def batches() -> Iterator[list[Any]]:
            sized = ((self.example(row), _size(row)) for row in table.rows(request))
            with progress(f"Tokenising {table.key}", total) as advance:
                for batch in in_batches(sized):
                    yield batch
                    advance(len(batch))

        unknown_id = self.tokenizer.unk_token_id
        if unknown_id in (self.tokenizer.eos_token_id, self.pad_id):  # one token in several roles
            unknown_id = None
        with quiet():
            facts |= write_tokens(folder, self.tokenise_all(batches()), unknown_id)
        if facts["unknown"] > NOTABLE_UNKNOWN_SHARE * facts["tokens"]:
            share = facts["unknown"] / facts["tokens"]
            request.note(f"{share:.1%} of the tokens stand for text that the tokenizer lacks")
        if not facts["rows"]:
            raise DataError(f"{table.key} holds no text. Check the file and the column's name.")
        files = [str(path) for path in table.files]
        facts |= {"notes": request.notes, "files": files, "source": table.identity}
        (folder / "facts.json").write_text(json.dumps(facts))

    def _hold_out(self) -> None:
        rows = self.prepared("train")
        mask = held_out(len(rows), self.val_fraction, self.seed, rows.targets)
        if not mask.any():
            raise DataError(
                f"task.train has too few rows ({len(rows)}) to hold some out for validation. "
                "Give task.val, or do without: task.val_fraction=0."
            )
        self._splits = {"train": rows.select(~mask), "val": rows.select(mask)}
        self._held_out = digest([rows.facts["source"], rows.facts.get("classes"), mask.tobytes()])
        if self.restored and self._held_out != self.restored["held_out"]:
            raise DataError(
                "The rows that this run held out cannot be found again, because the training data, "
                "the seed or task.val_fraction has changed. Name the rows: task.val=FILE."
            )

    def clip(self, text: str, from_end: bool = False) -> str:
        most = CHARACTERS_PER_TOKEN * self.max_length
        return text[-most:] if from_end else text[:most]

    def encode(self, **texts: list[str]) -> tuple[dict[str, Any], list[bool]]:
        """The tokenizer's columns for these arguments, and which rows it had to truncate."""

        def call(rows: Sequence[int], max_length: int) -> Any:
            given = {name: [self.clip(each[row]) for row in rows] for name, each in texts.items()}
            return self.tokenizer(
                **given, truncation=True, max_length=max_length, return_attention_mask=False
            )

        count = len(next(iter(texts.values())))
        columns = dict(call(range(count), self.max_length))
        truncated = [False] * count
        full = [row for row, ids in enumerate(columns["input_ids"]) if len(ids) >= self.max_length]
        longer = call(full, self.max_length + 1)["input_ids"] if full else []
        for row, ids in zip(full, longer, strict=True):
            truncated[row] = len(ids) > self.max_length
        return columns, truncated

    def describe(self) -> dict[str, str]:
        facts = dict(self._model_facts)
        for split, title in (("train", "training tokens"), ("val", "validation tokens")):
            if rows := self._splits.get(split):
                lengths = rows.lengths
                facts[title] = (
                    f"{lengths.sum(dtype=np.int64):,} in {len(rows):,} rows"
                    f"{' held out' * (split == 'val' and self._held_out is not None)} "
                    f"(mean {lengths.mean():.0f}, longest {lengths.max():,}); "
                    f"{rows.truncated.sum():,} truncated to {self.max_length:,}"
                )
        return facts

    # Checkpoints

    def fingerprint(self) -> dict[str, str]:
        train, val = self.dataset("train"), self.dataset("val")
        assert train
        base = {"LoRA base model": self.pretrained.pin} if self.lora else {}
        return base | {
            "tokenizer": self.pretrained.vocabulary,
            "training data": train.checksum(),
            "validation data": val.checksum() if val else "none",
        }

    def weights_to_save(self, model: Any) -> dict[str, Tensor]:
        return adapter_weights(model) if self.lora else super().weights_to_save(model)

    def assets(self) -> dict[str, Any]:
        return self.restored or {
            "kind": self.model_kind,
            "files": self._model_files,
            "vocabulary": self.pretrained.vocabulary,
            "lora": asdict(self.lora) if self.lora else None,
            "base": self.pretrained.pin if self.lora else None,
            "held_out": self._held_out,
        }

    def restore(self, assets: dict[str, Any]) -> None:
        if assets.get("kind") != self.model_kind:
            raise CheckpointError(
                "The checkpoint was trained with another task. Leave task as it was."
            )
        if assets["lora"] != (asdict(self.lora) if self.lora else None):
            raise ConfigError(
                "The task.lora settings of a trained run cannot change. Leave them out."
            )
        self.restored = assets
        self.pretrained.restore(assets["files"])

    def inherit(
        self, model: Any, weights: dict[str, Tensor], assets: dict[str, Any]
    ) -> dict[str, Tensor]:
        mine = self.assets()
        if assets.get("vocabulary") != mine["vocabulary"]:
            raise ConfigError(
                f"init_from: that run has another tokenizer than {self.pretrained.name}. Set "
                "task.model to the model that it started from."
            )
        adapters = [{**(each["lora"] or {}), "dropout": None} for each in (assets, mine)]
        if assets["kind"] != mine["kind"] or assets["base"] != mine["base"]:
            difference = "task, use of LoRA or LoRA base"
        elif adapters[0] != adapters[1]:
            difference = "LoRA rank, alpha or targets"
        else:
            return weights
        raise ConfigError(
            f"init_from: that run differs from this one in its {difference}. Make a model of it "
            "with `trainer export RUN FOLDER`, and start from that: task.model=FOLDER."
        )

    # After training

    def predict_file(self, model: Any, path: str, sampling: Sampling) -> Iterator[dict[str, Any]]:
        table = Table(path, "--input", "test")
        request = Request(self.input_columns, self.header, other_columns=True)
        total = sum(1 for _ in table.rows(request))
        for note in request.notes:
            log.info("%s: %s", table.key, note)
        with progress("Predicting", total) as advance:
            for rows in in_batches((row, _size(row)) for row in table.rows(request)):
                answers = self.predict_rows(model, rows, sampling)
                yield from map(_with_answer, rows, answers)
                advance(len(rows))

    def report_truncation(self, rows: int, length: int) -> None:
        if rows:
            log.warning("%s truncated to %d tokens.", f"{rows:,} input{'s' * (rows > 1)}", length)

    def export(self, model: Any, folder: Path, adapter: bool) -> None:
        if adapter and not self.lora:
            raise ConfigError("--adapter needs a run that was trained with task.lora.")
        with quiet():
            if adapter:
                model.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
            else:
                (model.merge_and_unload() if self.lora else model).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)


def _check_columns(read: Sequence[Column], header: list[str] | None) -> None:
    for number, (name, setting) in enumerate(read):
        if not name.strip():
            raise ConfigError(f"{setting} is empty. Give the name of a column.")
        for earlier in read[:number]:
            if earlier.name == name:
                raise ConfigError(f"{earlier.setting} and {setting} both name the column {name!r}.")
        if header is not None and fold(name) not in map(fold, header):
            raise ConfigError(
                f"{setting} is {name!r}, which is not among task.columns ({', '.join(header)}). "
                f"Name every column of the file in order, and set {setting} to one of them."
            )


def _checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise ConfigError(
            f"{type(model).__name__} cannot recompute activations. "
            "Remove task.gradient_checkpointing."
        )
    # The reentrant kind works with neither DDP nor frozen embeddings.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})  # the first name is from later versions of transformers


def _outermost(modules: list[str]) -> list[str]:
    inside = tuple(f"{name}." for name in modules)
    return [name for name in dict.fromkeys(modules) if not name.startswith(inside)]


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _size(row: Row) -> int:
    return sum(len(str(value)) for value in row.values)


def _with_answer(row: Row, answer: dict[str, Any]) -> dict[str, Any]:
    """The row's own cells, which are never overwritten, and then the prediction."""
    cells = dict(row.cells)
    for field, value in answer.items():
        name, number = f"predicted_{field}", 1
        while name in cells:
            name = f"predicted_{field}_{(number := number + 1)}"
        cells[name] = value
    return cells
