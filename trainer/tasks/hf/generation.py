"""Generates text, from prompts that are tokenised as they were in training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.data.cells import text_of
from trainer.data.rows import Row
from trainer.errors import ConfigError, DataError
from trainer.task import Sampling
from trainer.tasks.hf.columns import OptionalColumn
from trainer.tasks.hf.preprocessor import Preprocessor
from trainer.tasks.hf.source import ModelSource, quiet
from trainer.tasks.hf.tokens import by_length, model_inputs
from trainer.utils.batches import to_device

DEFAULT_NEW_TOKENS = 256
ROWS_PER_BATCH, TOKENS_PER_BATCH = 16, 8192


@dataclass(eq=False, kw_only=True)
class PromptPreprocessor(Preprocessor):
    """A form of data for a model that writes text."""

    reports_unused_columns = True

    more_prompt_columns: Sequence[OptionalColumn] = ()  # They follow the first of `columns`.

    @property
    def optional_columns(self) -> list[OptionalColumn]:
        return list(self.more_prompt_columns)

    @abstractmethod
    def prompts(self, rows: list[Row], new_tokens: int) -> list[list[int]]:
        """The tokens to generate from."""

    def stop_ids(self) -> list[int]:
        """The tokens that end a response in training, and so must end generation."""
        return [self.tokenizer.eos_token_id]

    def add_stop_ids(self, settings: Any) -> None:
        """Puts them in a model's generation config, so that an export stops there too."""
        try:
            settings.validate(strict=True)
        except ValueError:  # Sampling options without sampling could not be saved again.
            settings.do_sample = True
        known = settings.eos_token_id
        stops = [*(known if isinstance(known, list) else [known]), *self.stop_ids()]
        stops = [number for number in dict.fromkeys(stops) if number is not None]
        settings.eos_token_id = stops[0] if len(stops) == 1 else stops

    def check_model(self) -> None:
        if self.tokenizer.eos_token_id is None:
            raise DataError(
                f"task.model: {self.source.name} has no end-of-text token, so it is not a "
                "model that writes text. Choose one that is, or use task=classify."
            )

    def prompt_of(self, row: Row) -> str:
        """The prompt's columns, joined by a blank line, without those that are empty."""
        if not self.more_prompt_columns:
            return self.text_at(row, 0)
        more = [text_of(column.of(row), row, column.name) for column in self.more_prompt_columns]
        return "\n\n".join(text for text in (self.text_at(row, 0), *more) if text.strip())

    def prompt_and_response(self, row: Row) -> tuple[str, str]:
        prompt, response = self.prompt_of(row), self.text_at(row, 1)
        if not response.strip():
            name = self.columns[1].name
            raise DataError(f"{row.place}: {name} is empty. Give the row a response, or remove it.")
        return prompt, response


def generate(
    model: Any, preprocessor: PromptPreprocessor, rows: list[Row], sampling: Sampling
) -> list[dict[str, Any]]:
    source = preprocessor.source
    options = _options(source, sampling)
    prompts = preprocessor.prompts(rows, options["max_new_tokens"])
    continues = not model.config.is_encoder_decoder
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]
    answers: list[dict[str, Any]] = [{} for _ in rows]
    lengths = [len(prompt) + options["max_new_tokens"] for prompt in prompts]
    for batch in by_length(lengths, ROWS_PER_BATCH, TOKENS_PER_BATCH):
        inputs = model_inputs([prompts[index] for index in batch], source.pad_id, left=continues)
        with quiet():
            written = model.eval().generate(**to_device(inputs, model.device), **options)
        start = inputs["input_ids"].shape[1] if continues else 1
        for index, tokens in zip(batch, written[:, start:].tolist(), strict=True):
            end = next((at for at, token in enumerate(tokens) if token in stops), None)
            answers[index]["text"] = source.tokenizer.decode(tokens[:end], skip_special_tokens=True)
    return answers


def _options(source: ModelSource, sampling: Sampling) -> dict[str, Any]:
    """The likeliest token each time, unless a temperature or top-k asks for sampling."""
    most = source.positions and source.positions - 1
    count = sampling.max_new_tokens
    if count is None:
        count = min(DEFAULT_NEW_TOKENS, (most + 1) // 2) if most else DEFAULT_NEW_TOKENS
    elif most and count > most:
        raise ConfigError(
            f"{source.name} can write at most {most:,} tokens. Lower --max-new-tokens."
        )
    options = {"max_new_tokens": count, "pad_token_id": source.pad_id, "use_cache": True}
    if sampling.temperature == 0 or (sampling.temperature, sampling.top_k) == (None, None):
        return options | {"do_sample": False}
    chance = {"temperature": sampling.temperature or 1.0, "top_k": sampling.top_k or 0}
    return options | chance | {"do_sample": True, "top_p": 1.0}
