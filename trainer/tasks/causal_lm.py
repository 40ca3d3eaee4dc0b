"""Trains a model to continue text, to answer a prompt, or to take its turn in a chat."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from trainer.config.roles import Role
from trainer.data.rows import Column, Row
from trainer.errors import ConfigError
from trainer.task import AnsweredPrompt, Sampling
from trainer.tasks.pretrained import PretrainedTask

if TYPE_CHECKING:
    from trainer.tasks.hf.generation import PromptPreprocessor
    from trainer.tasks.hf.lm_loss import TokenLoss


@dataclass(eq=False, kw_only=True)
class CausalLM(PretrainedTask):
    """Reads `text` (packed into blocks), `prompt` and `response`, or `messages`."""

    per_task_key = "causal_lm"
    model_kind = "CausalLM"

    text: Annotated[str | None, Role.NAME] = None
    prompt: Annotated[str | None, Role.NAME] = None
    response: Annotated[str | None, Role.NAME] = None
    separator: str | None = None
    messages: Annotated[str | None, Role.NAME] = None

    @cached_property
    def preprocessor(self) -> PromptPreprocessor:
        from trainer.tasks.hf.causal_text import PackedText, PromptResponse
        from trainer.tasks.hf.chat import Conversations

        named = {key: getattr(self, key) for key in ("text", "prompt", "response", "messages")}
        given = {key: name for key, name in named.items() if name is not None} or {"text": "text"}
        if list(given) not in (["text"], ["prompt", "response"], ["messages"]):
            raise ConfigError(
                "Set either task.text, or task.prompt and task.response together, or "
                f"task.messages. You set {' and '.join(f'task.{key}' for key in given)}."
            )
        columns = [Column(name, f"task.{key}") for key, name in given.items()]
        if "prompt" in given:
            # A line break is hard to type in an override.
            separator = "\n" if self.separator is None else self.separator.replace("\\n", "\n")
            return PromptResponse(self.model_source, self.max_length, columns, separator)
        if self.separator is not None:
            raise ConfigError("task.separator has no effect without task.prompt and task.response.")
        form = PackedText if "text" in given else Conversations
        return form(self.model_source, self.max_length, columns)

    @cached_property
    def objective(self) -> TokenLoss:
        from trainer.tasks.hf.lm_loss import CausalLoss

        return CausalLoss()

    def adapt_model(self, model: Any) -> None:
        self.objective.try_skipping_logits(model, self.preprocessor)
        self.preprocessor.add_stop_ids(model.generation_config)

    def predict_rows(self, model: Any, rows: list[Row], sampling: Sampling) -> list[dict[str, Any]]:
        from trainer.tasks.hf.generation import generate

        return generate(model, self.preprocessor, rows, sampling)

    def _answer_validation_row(self, model: Any, row: Any) -> AnsweredPrompt:
        from trainer.tasks.hf.generation import answer_row

        return answer_row(model, self.preprocessor, row)


TASK = CausalLM
