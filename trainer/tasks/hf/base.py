"""What the fine-tuning tasks share: their settings, and what each of them has to supply."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainer.data.rows import Column, ColumnRequest, Row, fold
from trainer.data.table import Table
from trainer.errors import ConfigError
from trainer.task import Sampling, Task
from trainer.tasks.hf.backbone import Backbone
from trainer.tasks.hf.lora import Lora, adapter_weights
from trainer.tasks.hf.predicting import answered
from trainer.tasks.hf.preparing import prepared
from trainer.tasks.hf.pretrained import Pretrained
from trainer.tasks.hf.splits import Files, Splits
from trainer.tasks.hf.tokens import TokenRows, Tokens
from trainer.utils.validation import Count, Fraction, Positive

SHORTEST_MAX_LENGTH = 4


@dataclass(eq=False)
class FineTuning(Task):
    """A subclass says which columns it reads, how they become tokens, and what the loss is."""

    model_kind: ClassVar[str]  # as in transformers.AutoModelFor...
    default_max_length: ClassVar[int] = 512

    model: str
    train: Files
    val: Files | None = None
    val_fraction: Fraction | None = None
    _: KW_ONLY
    columns: list[str] | None = None
    max_length: Count | None = None
    revision: str | None = None
    lora: Count | None = None
    lora_alpha: Positive | None = None
    lora_dropout: Fraction | None = None
    lora_targets: str | list[str] | None = None
    gradient_checkpointing: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.model.strip():
            raise ConfigError("task.model is empty. Give a Hugging Face name or a folder.")
        if self.val is not None and self.val_fraction is not None:
            raise ConfigError("task.val_fraction has no effect with task.val. Remove one of them.")
        if self.max_length is not None and self.max_length < SHORTEST_MAX_LENGTH:
            raise ConfigError(f"task.max_length must be at least {SHORTEST_MAX_LENGTH}.")
        self.read = self.columns_to_read()
        _check_columns(self.read, self.columns)
        lora = Lora.of(self.lora, self.lora_alpha, self.lora_dropout, self.lora_targets)
        self.pretrained = Pretrained(self.model, self.revision)
        self.backbone = Backbone(
            self.pretrained, self.model_kind, lora, self.gradient_checkpointing
        )
        self.splits = Splits(self.train, self.val, self.val_fraction, self.seed, self.prepare)
        self.restored: dict[str, Any] = {}

    # What a subclass supplies

    @abstractmethod
    def columns_to_read(self) -> list[Column]:
        """The inputs, and then the target if there is one."""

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

    def request(self) -> ColumnRequest:
        return ColumnRequest(self.read, self.columns)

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
    def token_limit(self) -> int:
        limit = self.pretrained.positions
        if self.max_length is None:
            return min(self.default_max_length, limit or self.default_max_length)
        if limit and self.max_length > limit:
            raise ConfigError(
                f"task.max_length is {self.max_length}, but {self.pretrained.name} takes at "
                f"most {limit} tokens. Lower it."
            )
        return self.max_length

    @cached_property
    def pad_id(self) -> int:
        tokenizer = self.tokenizer
        ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
        return next(number for number in ids if number is not None)

    def unknown_id(self) -> int | None:
        """The token for text that the tokenizer lacks, unless it has other roles too."""
        number = self.tokenizer.unk_token_id
        return None if number in (self.tokenizer.eos_token_id, self.pad_id) else number

    def largest_id(self) -> int:
        return max(self.pad_id, self.splits.largest_id())

    def build_model(self) -> nn.Module:
        self.check_model()
        return self.backbone.build(self)

    # The data

    def dataset(self, split: str) -> TokenRows | None:
        return self.splits.rows(split)

    def lengths(self, split: str) -> Any:
        rows = self.dataset(split)
        return None if rows is None else rows.lengths

    def prepare(self, split: str, table: Table) -> TokenRows:
        self.check_model()
        shared = [self.model_kind, self.token_limit, self.columns, self.read]
        settings = [shared, self.pretrained.tokenizer_identity, self.preparation_settings(split)]
        return prepared(self, split, table, settings)

    def describe(self) -> dict[str, str]:
        return self.backbone.facts | self.splits.describe(self.token_limit)

    # Checkpoints

    def fingerprint(self) -> dict[str, str]:
        return self.backbone.fingerprint() | self.splits.fingerprint()

    def weights_to_save(self, model: Any) -> dict[str, Tensor]:
        return adapter_weights(model) if self.lora else super().weights_to_save(model)

    def assets(self) -> dict[str, Any]:
        return self.restored or self.backbone.assets() | {"held_out": self.splits.held_out}

    def restore(self, assets: dict[str, Any]) -> None:
        self.backbone.restore(assets)
        self.splits.restore(assets["held_out"])
        self.restored = assets

    def inherit(
        self, model: Any, weights: dict[str, Tensor], assets: dict[str, Any]
    ) -> dict[str, Tensor]:
        self.backbone.check_can_inherit(assets)
        return weights

    # After training

    def predict_file(self, model: Any, path: str, sampling: Sampling) -> Iterator[dict[str, Any]]:
        request = ColumnRequest(self.input_columns, self.columns, other_columns=True)
        return answered(path, request, lambda rows: self.predict_rows(model, rows, sampling))

    def export(self, model: Any, folder: Path, adapter: bool) -> None:
        self.backbone.export(model, folder, adapter)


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
                f"Name every column of the file in order, and set {setting} to one of them. "
                "For a file that has a header, set task.columns=null."
            )
