"""Trains a model to continue text, to answer a prompt, or to take its turn in a chat."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.cells import text_of
from trainer.data.formats.plain import pieces
from trainer.data.rows import Column, ColumnRequest, MissingColumn, Row
from trainer.data.table import Table
from trainer.errors import ConfigError, DataError
from trainer.tasks.hf.chat import Chat, closing_ids, read_chat, render, tokenise_chat
from trainer.tasks.hf.encoding import clip
from trainer.tasks.hf.generating import Generating
from trainer.tasks.hf.predicting import report_truncation
from trainer.tasks.hf.token_loss import IGNORED, loss_at, same
from trainer.tasks.hf.tokens import TokenRow, TokenRows, Tokens, mask_of, pad


@dataclass(eq=False, kw_only=True)
class CausalLM(Generating):
    """Reads `text` (packed into blocks), `prompt` and `response`, or `messages`."""

    model_kind = "CausalLM"
    default_max_length = 1024

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    separator: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.form = self.read[0].setting.removeprefix("task.")
        if self.separator is not None and self.form != "prompt":
            raise ConfigError("task.separator has no effect without task.prompt and task.response.")
        # A line break is hard to type in an override.
        separator = "\n" if self.separator is None else self.separator.replace("\\n", "\n")
        self.after_prompt = separator if self.form == "prompt" else ""

    def columns_to_read(self) -> list[Column]:
        named = {key: getattr(self, key) for key in ("text", "prompt", "response", "messages")}
        given = {key: name for key, name in named.items() if name is not None} or {"text": "text"}
        if list(given) not in (["text"], ["prompt", "response"], ["messages"]):
            raise ConfigError(
                "Set either task.text, or task.prompt and task.response together, or "
                f"task.messages. You set {' and '.join(f'task.{key}' for key in given)}."
            )
        return [Column(name, f"task.{key}") for key, name in given.items()]

    # The data

    def request(self) -> ColumnRequest:
        return ColumnRequest(self.read, self.columns, documents=self.form == "text")

    def preparation_settings(self, split: str) -> Any:
        return self.after_prompt

    def prepare(self, split: str, table: Table) -> TokenRows:
        try:
            return super().prepare(split, table)
        except MissingColumn as error:
            if self.form != "text":
                raise
            raise MissingColumn(
                f"{error} To train on responses alone, set task.prompt and task.response, or "
                "task.messages."
            ) from None

    def example(self, row: Row) -> Any:
        if self.form == "text":
            return text_of(row.values[0], row, self.read[0].name), row.continues
        if self.form == "prompt":
            return self.prompt_and_response(row)
        chat = read_chat(row, self.read[0].name)
        if not any(message["role"] == "assistant" for message in chat.messages[1:]):
            raise DataError(
                f"{row.place}: the conversation has no reply from the assistant to learn from. "
                "Add one, or remove the row."
            )
        return chat

    def tokenise_all(self, batches: Iterable[list[Any]]) -> Iterator[Tokens]:
        return self._pack(batches) if self.form == "text" else super().tokenise_all(batches)

    def _pack(self, batches: Iterable[list[tuple[str, bool]]]) -> Iterator[Tokens]:
        """Joins the documents, each closed by the end-of-text token, and cuts them into blocks."""
        size, waiting, is_open = self.token_limit, [], False
        for batch in batches:
            parts = [list(pieces(text)) for text, _ in batch]
            encoded = iter(self._ids([piece for part in parts for piece in part]))
            for part, (text, continues) in zip(parts, batch, strict=True):
                ids = [number for _ in part for number in next(encoded)]
                if is_open or text.strip():
                    waiting += [] if is_open else self._opening
                    waiting += ids if continues else [*ids, self.tokenizer.eos_token_id]
                    is_open = continues
            blocks = [waiting[at : at + size] for at in range(0, len(waiting) - size + 1, size)]
            del waiting[: len(blocks) * size]
            if blocks:
                yield Tokens({"input_ids": blocks}, [False] * len(blocks))
        if len(waiting) > 1:  # a lone token predicts nothing
            yield Tokens({"input_ids": [waiting]}, [False])

    def tokenise(self, examples: list[Any]) -> Tokens:
        if self.form == "messages":
            rows = [tokenise_chat(self.tokenizer, chat, self.token_limit) for chat in examples]
        else:
            prompts = self._prompt_ids([prompt for prompt, _ in examples])
            responses = self._ids([clip(response, self.token_limit) for _, response in examples])
            end = self.tokenizer.eos_token_id
            rows = [
                ([*prompt, *response, end], [0] * len(prompt) + [1] * (len(response) + 1))
                for prompt, response in zip(prompts, responses, strict=True)
            ]
        ids, trained = zip(*(self._fit(*row) for row in rows), strict=True)
        truncated = [len(whole) > self.token_limit for whole, _ in rows]
        return Tokens({"input_ids": ids, "trained": trained}, truncated)

    def _fit(self, ids: list[int], trained: list[int]) -> tuple[list[int], list[int]]:
        """Cuts the prompt's start, down to half the length, and then the response's end."""
        prompt = trained.index(1, 1)
        room = max(self.token_limit - (len(ids) - prompt), self.token_limit // 2)
        kept = self._shorten(ids[:prompt], room)
        ids, trained = kept + ids[prompt:], [0] * len(kept) + trained[prompt:]
        return ids[: self.token_limit], trained[: self.token_limit]

    def _shorten(self, prompt: list[int], room: int) -> list[int]:
        if len(prompt) <= room:
            return prompt
        opening = len(self._opening) if len(self._opening) < room else 0
        return prompt[:opening] + prompt[len(prompt) - room + opening :]

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]

    def _prompt_ids(self, prompts: list[str]) -> list[list[int]]:
        """Tokenised apart from the response, as they will be when the model has to write it."""
        ends = [clip(prompt, self.token_limit, from_end=True) for prompt in prompts]
        encoded = self._ids([end + self.after_prompt for end in ends])
        return [self._opening + ids or [self.tokenizer.eos_token_id] for ids in encoded]

    @cached_property
    def _opening(self) -> list[int]:
        """The start-of-text token, for a model whose tokenizer adds one."""
        start = self.tokenizer("a")["input_ids"][:1]
        return [] if start == self._ids(["a"])[0][:1] else start

    def collate(self, rows: list[TokenRow]) -> dict[str, Tensor]:
        ids = [row["input_ids"] for row in rows]
        padded, real = pad(ids, self.pad_id), mask_of(ids)
        trained = (
            pad([row["trained"] for row in rows], 0) > 0 if "trained" in rows[0] else real.copy()
        )
        trained[:, 0] = False
        batch = {
            "input_ids": padded,
            "attention_mask": real.astype(np.int64),
            "labels": np.where(trained, padded, IGNORED),
            "positions": np.flatnonzero(trained) - 1,  # each token is predicted from the one before
        }
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    # The model

    def check_model(self) -> None:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        name, config = self.pretrained.name, self.pretrained.config
        if config.is_encoder_decoder:
            raise ConfigError(f"{name} is an encoder-decoder model. Use task=seq2seq.")
        is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if is_encoder and not getattr(config, "is_decoder", False):
            raise ConfigError(
                f"{name} reads text in both directions, so it would see the token that it should "
                "predict. Choose a decoder such as distilbert/distilgpt2, or use task=classify."
            )
        super().check_model()
        tokenizer = self.tokenizer
        if self.form == "messages" and not (tokenizer.chat_template and tokenizer.is_fast):
            raise ConfigError(
                f"task.messages needs a chat template and a fast tokenizer, which {name} lacks. "
                "Choose an instruction-tuned model, or use task.prompt and task.response."
            )

    def thin_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        # No token sees the padding after it, and attention is faster without a mask.
        positions = batch["positions"]
        targets = batch["labels"].flatten()[positions + 1]
        return loss_at(model, {"input_ids": batch["input_ids"]}, positions, targets)

    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        return [
            {"input_ids": ids, "trained": [0, 0, 1, 1]},
            {"input_ids": ids[:2], "trained": [0, 1]},
        ]

    def expected_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        output, labels = model(**inputs, use_cache=False), batch["labels"]
        logits = output.logits
        # The decoders of BART and its kin expect labels that are already shifted.
        if same(output.loss, nn.functional.cross_entropy(logits.transpose(1, 2), labels)):
            return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return output.loss

    def stop_ids(self) -> list[int]:
        return super().stop_ids() + (closing_ids(self.tokenizer) if self.form == "messages" else [])

    # After training

    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        if self.form == "messages":
            prompts = self._ids(
                [render(self.tokenizer, self._question(row), then_reply=True) for row in rows]
            )
        else:
            prompts = self._prompt_ids(
                [text_of(row.values[0], row, self.read[0].name) for row in rows]
            )
        if self.pretrained.positions is None:
            return prompts
        room = self.pretrained.positions - new_tokens
        report_truncation(sum(len(prompt) > room for prompt in prompts), room)
        return [self._shorten(prompt, room) for prompt in prompts]

    def _question(self, row: Row) -> Chat:
        """Plain text is a user's message. A conversation's final reply is left for the model."""
        value, column = row.values[0], self.read[0].name
        if isinstance(value, str) and not "".join(value[:100].split()).startswith("[{"):
            return Chat([{"role": "user", "content": text_of(value, row, column)}], row.place)
        messages = read_chat(row, column).messages
        is_answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
        return Chat(messages[:-1] if is_answered else messages, row.place)
