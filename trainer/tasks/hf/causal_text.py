"""Tokens for a model that continues text: packed documents, or prompts with responses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from torch import Tensor

from trainer.data.formats.plain import pieces
from trainer.data.rows import Row
from trainer.errors import ConfigError, DataError
from trainer.tasks.hf.edge_tokens import without_ending
from trainer.tasks.hf.generation import PromptPreprocessor
from trainer.tasks.hf.plain_ids import plain_ids
from trainer.tasks.hf.preprocessor import TrainingFacts
from trainer.tasks.hf.tokens import IGNORED, TokenRow, Tokens, model_inputs, pad, report_truncation

MarkedTokens = tuple[list[int], list[int]]  # The ids, and for each a 1 if it is trained.


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    continues: bool
    spans_lines: bool


class LinkedPiece(NamedTuple):
    """A piece that knows where it stands among the others, and so can be tokenised alone."""

    text: str
    opens: bool = False
    closes: bool = False
    follows_end: bool = False


@dataclass(eq=False)
class CausalPreprocessor(PromptPreprocessor):
    """A row has `input_ids`, and a column `trained` of 0 and 1 unless every token is trained."""

    default_max_length = 1024

    separator: str = ""  # It follows every prompt.

    def check_model(self) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        name, config = self.source.name, self.source.config
        if config.is_encoder_decoder:
            raise ConfigError(f"{name} is an encoder-decoder model. Use task=seq2seq.")
        is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if is_encoder and not getattr(config, "is_decoder", False):
            raise ConfigError(
                f"{name} reads text in both directions, so it would see the token that it should "
                "predict. Choose a decoder such as distilbert/distilgpt2, or use task=classify."
            )
        super().check_model()

    def cache_key(self, training: TrainingFacts) -> Any:
        return self.separator

    def collate(self, rows: list[TokenRow]) -> dict[str, Tensor]:
        batch = model_inputs([row["input_ids"] for row in rows], self.source.pad_id)
        if any("trained" in row for row in rows):  # In a mixture, only some rows may have it.
            marks = [row.get("trained", [1] * len(row["input_ids"])) for row in rows]
            trained = pad(marks, 0) > 0
        else:
            trained = batch["attention_mask"] > 0
        trained[:, 0] = False
        batch["labels"] = batch["input_ids"].where(trained, IGNORED)
        # Each token is predicted from the one before it.
        return batch | {"positions": trained.flatten().nonzero()[:, 0] - 1}

    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        prompts = self.whole_prompts(rows)
        if self.source.positions is None:
            return prompts
        room = self.source.positions - new_tokens
        report_truncation(sum(len(prompt) > room for prompt in prompts), room)
        return [self._shorten(prompt, room) for prompt in prompts]

    def whole_prompts(self, rows: list[Row]) -> list[list[int]]:
        return self._prompt_ids([self.prompt_of(row) for row in rows])

    def closed_reply(self, prompt: str, reply: str) -> list[int]:
        """The tokens of an exchange, of which the last is the one that generation stops at."""
        return [*self._prompt_ids([prompt])[0], *self._ids([reply])[0], self.tokenizer.eos_token_id]

    def _truncate(self, rows: list[MarkedTokens]) -> Tokens:
        ids, trained = zip(*(self._fit(*row) for row in rows), strict=True)
        truncated = [len(whole) > self.token_limit for whole, _ in rows]
        return Tokens({"input_ids": ids, "trained": trained}, truncated)

    def fit_together(self, rows: list[MarkedTokens]) -> list[MarkedTokens]:
        """For responses to one prompt, of which each then keeps the same part."""
        longest = max(len(ids) - trained.index(1, 1) for ids, trained in rows)
        return [self._fit_beside(*row, longest) for row in rows]

    def _fit(self, ids: list[int], trained: list[int]) -> MarkedTokens:
        return self.fit_together([(ids, trained)])[0]

    def _fit_beside(self, ids: list[int], trained: list[int], response: int) -> MarkedTokens:
        """Cuts the prompt's start, down to half the length, and then the response's end."""
        prompt = trained.index(1, 1)
        room = max(self.token_limit - response, self.token_limit // 2)
        kept = self._shorten(ids[:prompt], room)
        ids, trained = kept + ids[prompt:], [0] * len(kept) + trained[prompt:]
        return ids[: self.token_limit], trained[: self.token_limit]

    def _shorten(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) <= room:
            return prompt
        opening = len(self._opening) if len(self._opening) < room else 0
        return prompt[:opening] + prompt[len(prompt) - room + opening :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return plain_ids(self.tokenizer, texts)

    def _prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        """Tokenised apart from the response, as they will be when the model has to write it."""
        ends = [self.clip(prompt, from_end=True) for prompt in prompts]
        encoded = self._ids([end + self.separator for end in ends])
        return [self._opened(ids) or [self.tokenizer.eos_token_id] for ids in encoded]

    def _opened(self, ids: list[int]) -> list[int]:
        """With the start-of-text token, unless the text has spelt it out."""
        return ids if ids[:1] == self._opening else self._opening + ids

    @cached_property
    def _opening(self) -> list[int]:
        """The start-of-text token, for a model whose tokenizer adds one."""
        start = self.tokenizer("a")["input_ids"][:1]
        return [] if start == self._ids(["a"])[0][:1] else start


class PackedText(CausalPreprocessor):
    """Documents, each with one start token and one end token, to be joined and cut into blocks."""

    reads_documents = True
    packs = True
    reports_unused_columns = False
    missing_column_advice = (
        " To train on responses alone, set task.prompt and task.response, or task.messages."
    )

    def example(self, row: Row) -> Piece:
        return Piece(self.text_at(row, 0), row.continues, row.spans_lines)

    def link(self, batches: Iterable[list[Piece]]) -> Iterator[list[LinkedPiece]]:
        ends, is_open, follows_end = [self.tokenizer.eos_token], False, False
        for batch in batches:
            linked = []
            for whole, continues, _ in batch:
                text = whole if continues else without_ending(whole, ends)
                if is_open or text.strip():
                    linked.append(LinkedPiece(text, not is_open, not continues, follows_end))
                    is_open, follows_end = continues, not continues
                else:
                    linked.append(LinkedPiece(""))
            yield linked

    def tokenise(self, batches: Iterable[list[LinkedPiece]]) -> Iterator[Tokens]:
        end = self.tokenizer.eos_token_id
        for batch in batches:
            parts = [[*pieces(piece.text)] if piece.text else [] for piece in batch]
            encoded = iter(self._ids([each for part in parts for each in part]))
            rows = []
            for piece, part in zip(batch, parts, strict=True):
                ids = list(chain.from_iterable(islice(encoded, len(part))))
                if piece.opens:
                    ids = self._opened(ids)
                    if piece.follows_end and ids[:1] == [end]:  # One token may serve as both.
                        ids = ids[1:]
                rows.append([*ids, end] if piece.closes else ids)
            yield Tokens({"input_ids": rows}, [False] * len(rows))


class PromptResponse(CausalPreprocessor):
    """Only the response and the end-of-text token after it are trained."""

    def example(self, row: Row) -> tuple[str, str]:
        if any(isinstance(value, list) for value in row.values[:2]):
            raise DataError(
                f"{row.place}: the prompt and the response must be texts, but the row has a list. "
                "If that holds messages, add task.as_chat=true."
            )
        return self.prompt_and_response(row)

    def tokenise(self, batches: Iterable[list[tuple[str, str]]]) -> Iterator[Tokens]:
        return (self._truncate(self.whole_rows(pairs)) for pairs in batches)

    def whole_rows(self, pairs: list[tuple[str, str]]) -> list[MarkedTokens]:
        prompts = self._prompt_ids([prompt for prompt, _ in pairs])
        texts = [without_ending(text, [self.tokenizer.eos_token]) for _, text in pairs]
        responses = self._ids([self.clip(text) for text in texts])
        end = self.tokenizer.eos_token_id
        return [
            ([*prompt, *response, end], [0] * len(prompt) + [1] * (len(response) + 1))
            for prompt, response in zip(prompts, responses, strict=True)
        ]
