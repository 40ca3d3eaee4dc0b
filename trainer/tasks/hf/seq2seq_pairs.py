"""Tokens for an encoder-decoder model: a prompt for the encoder, a response for the decoder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from trainer.data.rows import Row
from trainer.errors import ConfigError
from trainer.tasks.hf.edge_tokens import without_ending, without_opening
from trainer.tasks.hf.generation import PromptPreprocessor
from trainer.tasks.hf.languages import Languages
from trainer.tasks.hf.preprocessor import TrainingFacts
from trainer.tasks.hf.tokens import IGNORED, TokenRow, Tokens, model_inputs, pad, report_truncation


@dataclass(eq=False)
class Seq2SeqPairs(PromptPreprocessor):
    prefix: str
    source_lang: str | None = None
    target_lang: str | None = None
    languages: Languages | None = field(default=None, init=False)  # `check_model` sets them.

    def check_model(self) -> None:
        if not self.source.config.is_encoder_decoder:
            raise ConfigError(
                f"{self.source.name} is not an encoder-decoder model. Choose one such as "
                "google-t5/t5-small, or use task=causal_lm with the same columns."
            )
        super().check_model()
        if self.languages is None:
            self.languages = Languages.choose(self.source, self.source_lang, self.target_lang)

    def cache_key(self, training: TrainingFacts) -> Any:
        return self.prefix

    def example(self, row: Row) -> tuple[str, str]:
        prompt, response = self.prompt_and_response(row)
        return prompt, self.without_edge_tokens(response)

    def prompt_of(self, row: Row) -> str:
        return self.without_edge_tokens(super().prompt_of(row))

    def without_edge_tokens(self, text: str) -> str:
        """Without the start and end tokens that the tokenizer is going to add."""
        start, end = self._added_edge_tokens
        return without_ending(without_opening(text, start), [end])

    @cached_property
    def _added_edge_tokens(self) -> list[str | None]:
        added = self.tokenizer.convert_ids_to_tokens(self.tokenizer("a")["input_ids"])
        edges = self.tokenizer.bos_token, self.tokenizer.eos_token
        return [token if token in added else None for token in edges]

    def tokenise(self, batches: Iterable[list[tuple[str, str]]]) -> Iterator[Tokens]:
        end, limit = self.tokenizer.eos_token_id, self.token_limit
        for pairs in batches:
            prompts, cut_prompts = self._prompt_ids([prompt for prompt, _ in pairs])
            encoded, cut_responses = self.encode(text_target=[response for _, response in pairs])
            # Without a closing token the model would never learn to stop.
            labels = [ids if end in ids else [*ids, end][:limit] for ids in encoded["input_ids"]]
            truncated = [any(cut) for cut in zip(cut_prompts, cut_responses, strict=True)]
            yield Tokens({"input_ids": prompts, "labels": labels}, truncated)

    def collate(self, rows: list[TokenRow]) -> dict[str, Tensor]:
        batch = model_inputs([row["input_ids"] for row in rows], self.source.pad_id)
        labels = pad([row["labels"] for row in rows], IGNORED)
        return batch | {
            "labels": labels,
            "positions": (labels != IGNORED).flatten().nonzero()[:, 0],
        }

    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        prompts, truncated = self._prompt_ids([self.prompt_of(row) for row in rows])
        report_truncation(sum(truncated), self.token_limit)
        return prompts

    def _prompt_ids(self, prompts: list[str]) -> tuple[list[list[int]], list[bool]]:
        encoded, truncated = self.encode(text=[self.prefix + prompt for prompt in prompts])
        return [ids or [self.tokenizer.eos_token_id] for ids in encoded["input_ids"]], truncated
