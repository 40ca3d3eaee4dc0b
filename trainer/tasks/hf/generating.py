"""What the two tasks that predict tokens share: weights per token, perplexity and generation."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.data.cells import text_of
from trainer.data.rows import Row, RowSource
from trainer.errors import ConfigError, DataError
from trainer.task import Sampling
from trainer.tasks.hf.base import FineTuning
from trainer.tasks.hf.metrics import perplexity
from trainer.tasks.hf.pretrained import quiet
from trainer.tasks.hf.token_loss import allow_loss_at
from trainer.tasks.hf.tokens import TokenRow, by_length, mask_of, pad

DEFAULT_NEW_TOKENS = 256
ROWS_PER_BATCH, TOKENS_PER_BATCH = 16, 8192


class Generating(FineTuning):
    """A batch has the model's own arguments, and the flat `positions` that predict a label."""

    skips_logits = False

    @abstractmethod
    def thin_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        """The loss by way of `loss_at`."""

    @abstractmethod
    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        """Two rows of unequal length, made of these tokens."""

    @abstractmethod
    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        """The tokens to generate from."""

    def own_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        inputs = {name: tensor for name, tensor in batch.items() if name != "positions"}
        return model(**inputs, use_cache=False).loss

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return (self.thin_loss if self.skips_logits else self.own_loss)(model, batch)

    def weight(self, batch: dict[str, Tensor]) -> float:
        return len(batch["positions"])

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return {"perplexity": perplexity(loss)}

    def metric_names(self) -> Sequence[str]:
        return ("perplexity",)

    @torch.no_grad()
    def finish_model(self, model: Any) -> None:
        size = min(len(self.tokenizer), model.get_input_embeddings().weight.shape[0])
        batch = self.collate(self.trial_rows([size * n // 7 for n in (3, 5, 2, 4)]))
        expected = self.expected_loss(model, batch)
        self.skips_logits = allow_loss_at(model, lambda: self.thin_loss(model, batch), expected)

        settings = model.generation_config
        try:
            settings.validate(strict=True)
        except ValueError:  # sampling options without sampling, which cannot be saved again
            settings.do_sample = True
        known = settings.eos_token_id
        stops = [*(known if isinstance(known, list) else [known]), *self.stop_ids()]
        stops = [number for number in dict.fromkeys(stops) if number is not None]
        settings.eos_token_id = stops[0] if len(stops) == 1 else stops

    def describe(self) -> dict[str, str]:
        slower = {"loss": "the model's own, with logits for every position"}
        return super().describe() | ({} if self.skips_logits else slower)

    def expected_loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return self.own_loss(model, batch)

    def stop_ids(self) -> list[int]:
        """The tokens that end a response in training, and so must end generation."""
        return [self.tokenizer.eos_token_id]

    def check_model(self) -> None:
        if self.pretrained.tokenizer.eos_token_id is None:
            raise DataError(
                f"task.model: {self.pretrained.name} has no end-of-text token, so it is not a "
                "model that writes text. Choose one that is, or use task=classify."
            )

    def prompt_and_response(self, row: Row) -> tuple[str, str]:
        prompt, response = (
            text_of(value, row, column.name)
            for value, column in zip(row.values, self.read, strict=True)
        )
        if not response.strip():
            raise DataError(
                f"{row.place}: {self.read[1].name} is empty. Give the row a response, or remove it."
            )
        return prompt, response

    def predict_text(self, model: Any, text: str, sampling: Sampling) -> str:
        row = Row(RowSource("--prompt"), 1, [text], {})
        return self.predict_rows(model, [row], sampling)[0]["text"]

    @torch.no_grad()
    def predict_rows(self, model: Any, rows: list[Row], sampling: Sampling) -> list[dict[str, Any]]:
        options = self._options(sampling)
        prompts = self.prompts(rows, options["max_new_tokens"])
        continues = not model.config.is_encoder_decoder
        stops = model.generation_config.eos_token_id
        stops = stops if isinstance(stops, list) else [stops]
        answers: list[dict[str, Any]] = [{} for _ in rows]
        lengths = [len(prompt) + options["max_new_tokens"] for prompt in prompts]
        for batch in by_length(lengths, ROWS_PER_BATCH, TOKENS_PER_BATCH):
            chosen = [prompts[index] for index in batch]
            ids = torch.from_numpy(pad(chosen, self.pad_id, left=continues)).to(model.device)
            mask = torch.from_numpy(mask_of(chosen, left=continues)).to(ids)
            with quiet():
                written = model.eval().generate(input_ids=ids, attention_mask=mask, **options)
            written = written[:, ids.shape[1] if continues else 1 :].tolist()
            for index, tokens in zip(batch, written, strict=True):
                end = next((at for at, token in enumerate(tokens) if token in stops), None)
                answers[index]["text"] = self.tokenizer.decode(
                    tokens[:end], skip_special_tokens=True
                )
        return answers

    def _options(self, sampling: Sampling) -> dict[str, Any]:
        """The likeliest token each time, unless a temperature or top-k asks for sampling."""
        most = self.pretrained.positions and self.pretrained.positions - 1
        count = sampling.max_new_tokens
        if count is None:
            count = min(DEFAULT_NEW_TOKENS, (most + 1) // 2) if most else DEFAULT_NEW_TOKENS
        elif most and count > most:
            raise ConfigError(
                f"{self.pretrained.name} can write at most {most:,} tokens. Lower --max-new-tokens."
            )
        options = {"max_new_tokens": count, "pad_token_id": self.pad_id, "use_cache": True}
        if sampling.temperature == 0 or (sampling.temperature, sampling.top_k) == (None, None):
            return options | {"do_sample": False}
        chance = {"temperature": sampling.temperature or 1.0, "top_k": sampling.top_k or 0}
        return options | chance | {"do_sample": True, "top_p": 1.0}
