"""Tokens for an embedding model: a query, its passage, and perhaps passages that do not fit it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from trainer.data.cells import text_of
from trainer.data.rows import Row
from trainer.errors import ConfigError, DataError
from trainer.tasks.embedding.contrastive import NO_PASSAGE
from trainer.tasks.embedding.pooling import Pooling
from trainer.tasks.hf.columns import OptionalColumn
from trainer.tasks.hf.preprocessor import Preprocessor, ShownSequence, TrainingFacts
from trainer.tasks.hf.tokens import TokenRow, Tokens, model_inputs

QUERY = "query_input_ids"


@dataclass(eq=False)
class QueriesAndPassages(Preprocessor):
    """A row has a column of tokens for its query and for each passage, the positive first."""

    reports_unused_columns = True

    negatives: list[OptionalColumn]
    given_prompts: dict[str, str]  # By the names that sentence-transformers has for them.
    negatives_in_use: int = field(init=False, default=0)

    @cached_property
    def pooling(self) -> Pooling:
        own = Pooling.of_model(self.source)
        return replace(own, prompts=own.prompts | self.given_prompts)

    @cached_property
    def token_limit(self) -> int:
        if self.max_length is None and self.pooling.max_length:
            return self.pooling.max_length
        return super().token_limit

    @property
    def optional_columns(self) -> list[OptionalColumn]:
        return self.negatives

    def check_model(self) -> None:
        if self.source.config.is_encoder_decoder:
            raise ConfigError(f"{self.source.name} is an encoder-decoder. Choose an encoder.")
        for prompt in (self.pooling.query_prompt, self.pooling.passage_prompt):
            if len(self.tokenizer(prompt)["input_ids"]) >= self.token_limit:
                raise ConfigError("task.max_length leaves no room beside the prompt. Raise it.")

    def cache_key(self, training: TrainingFacts) -> Any:
        pooling, is_training = self.pooling, training is None  # Only those rows are surveyed.
        return [pooling.query_prompt, pooling.passage_prompt, pooling.lowercases, is_training]

    def example(self, row: Row) -> list[str]:
        texts = [self.text_at(row, index) for index in range(2)]
        for text, column in zip(texts, self.columns, strict=True):
            if not text.strip():
                raise DataError(f"{row.place}: {column.name} is empty. Fill it, or remove the row.")
        return texts + [text_of(column.of(row), row, column.name) for column in self.negatives]

    def survey(self, rows: Iterator[Row], folder: Path, training: TrainingFacts) -> dict[str, Any]:
        if training is not None or any(column.is_named for column in self.negatives):
            return {}
        return {"has_negatives": any(self.example(row)[2].strip() for row in rows)}

    def adopt(self, training: TrainingFacts) -> None:
        if training is not None and training.get("has_negatives", True):
            self.negatives_in_use = len(self.negatives)

    def tokenise(self, batches: Iterable[list[list[str]]]) -> Iterator[Tokens]:
        for examples in batches:
            columns, truncated = {}, np.zeros(len(examples), bool)
            for number, texts in enumerate(zip(*examples, strict=True)):
                ids, were_cut = self.token_ids(list(texts), is_query=number == 0)
                name = _passage(number - 1) if number else QUERY
                columns[name] = [
                    row if text.strip() else [] for row, text in zip(ids, texts, strict=True)
                ]
                truncated |= were_cut
            yield Tokens(columns, truncated.tolist())

    def token_ids(self, texts: list[str], is_query: bool) -> tuple[list[list[int]], list[bool]]:
        prompted = [self._prompt(is_query) + text for text in texts]
        if self.pooling.lowercases:
            prompted = [text.lower() for text in prompted]
        encoded, truncated = self.encode(text=prompted)
        return [ids or [self.source.pad_id] for ids in encoded["input_ids"]], truncated

    def collate(self, rows: list[TokenRow]) -> dict[str, Any]:
        """Every batch has the same passages, so that every process makes the same passes."""
        names = [_passage(number) for number in range(1 + self.negatives_in_use)]
        passages = [[row.get(name, ()) for row in rows] for name in names]
        return {
            "query": self.inputs([row[QUERY] for row in rows], is_query=True),
            "passages": [self.inputs(each, is_query=False) for each in passages],
            "keys": torch.tensor([list(map(_key, each)) for each in passages]).T,
        }

    def inputs(self, texts: list[Any], is_query: bool) -> dict[str, Any]:
        """The model's arguments, and the tokens that are `pooled`."""
        pad_id = self.source.pad_id
        batch = model_inputs([ids if len(ids) else [pad_id] for ids in texts], pad_id)
        pooled = batch["attention_mask"] > 0
        if not self.pooling.includes_prompt and (prompt := self._prompt(is_query)):
            ids = self.tokenizer(prompt)["input_ids"]
            count = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
            pooled[pooled.sum(1) > count, :count] = False
        return batch | {"pooled": pooled}

    def sequences_to_show(self, row: TokenRow) -> list[ShownSequence]:
        names = [QUERY, *map(_passage, range(1 + self.negatives_in_use))]
        roles = ["query", "positive", *["negative"] * self.negatives_in_use]
        pairs = zip(names, roles, strict=True)
        return [ShownSequence(row[name], None, role) for name, role in pairs if len(row[name])]

    def _prompt(self, is_query: bool) -> str:
        return self.pooling.query_prompt if is_query else self.pooling.passage_prompt


def _passage(number: int) -> str:
    return f"passage_{number}_input_ids"


def _key(ids: Any) -> int:
    """Passages with the same tokens are one and the same to the model."""
    tokens = np.asarray(ids, np.int64).tobytes()
    return xxhash.xxh3_64_intdigest(tokens) >> 1 | 1 if len(ids) else NO_PASSAGE
