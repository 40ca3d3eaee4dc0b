"""Trains an encoder-decoder model, such as T5 or BART, to turn a prompt into a response."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.cells import text_of
from trainer.data.rows import Column, Row
from trainer.errors import ConfigError
from trainer.tasks.hf.encoding import encode
from trainer.tasks.hf.generating import Generating
from trainer.tasks.hf.predicting import report_truncation
from trainer.tasks.hf.token_loss import IGNORED, loss_at
from trainer.tasks.hf.tokens import TokenRow, Tokens, mask_of, pad


@dataclass(eq=False, kw_only=True)
class Seq2Seq(Generating):
    """`max_length` limits the prompt and the response each. `prefix` goes before every prompt."""

    model_kind = "Seq2SeqLM"

    prompt: str = "prompt"
    response: str = "response"
    prefix: str = ""

    def columns_to_read(self) -> list[Column]:
        return [Column(self.prompt, "task.prompt"), Column(self.response, "task.response")]

    def preparation_settings(self, split: str) -> Any:
        return self.prefix

    def example(self, row: Row) -> tuple[str, str]:
        return self.prompt_and_response(row)

    def tokenise(self, examples: list[tuple[str, str]]) -> Tokens:
        prompts, cut_prompts = self._prompt_ids([prompt for prompt, _ in examples])
        responses = [response for _, response in examples]
        encoded, cut_responses = encode(self.tokenizer, self.token_limit, text_target=responses)
        # Without a closing token the model would never learn to stop.
        end = self.tokenizer.eos_token_id
        labels = [
            ids if end in ids else [*ids, end][: self.token_limit] for ids in encoded["input_ids"]
        ]
        truncated = [one or other for one, other in zip(cut_prompts, cut_responses, strict=True)]
        return Tokens({"input_ids": prompts, "labels": labels}, truncated)

    def _prompt_ids(self, prompts: list[str]) -> tuple[list[list[int]], list[bool]]:
        texts = [self.prefix + prompt for prompt in prompts]
        encoded, truncated = encode(self.tokenizer, self.token_limit, text=texts)
        return [ids or [self.tokenizer.eos_token_id] for ids in encoded["input_ids"]], truncated

    def collate(self, rows: list[TokenRow]) -> dict[str, Tensor]:
        ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
        batch = {
            "input_ids": pad(ids, self.pad_id),
            "attention_mask": mask_of(ids).astype(np.int64),
            "labels": pad(labels, IGNORED),
            "positions": np.flatnonzero(mask_of(labels)),
        }
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def check_model(self) -> None:
        if not self.pretrained.config.is_encoder_decoder:
            raise ConfigError(
                f"{self.pretrained.name} is not an encoder-decoder model. Choose one such as "
                "google-t5/t5-small, or use task=causal_lm with the same columns."
            )
        super().check_model()

    def thin_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        labels, positions = batch["labels"], batch["positions"]
        inputs = {
            "input_ids": batch["input_ids"],
            "attention_mask": batch["attention_mask"],
            "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels),
        }
        return loss_at(model, inputs, positions, labels.flatten()[positions])

    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        return [{"input_ids": ids, "labels": ids[:2]}, {"input_ids": ids[2:], "labels": ids[1:]}]

    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        texts = [text_of(row.values[0], row, self.read[0].name) for row in rows]
        prompts, truncated = self._prompt_ids(texts)
        report_truncation(sum(truncated), self.token_limit)
        return prompts
