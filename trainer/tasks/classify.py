"""Predicts a class or a number from a text or a pair of texts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from trainer.config.roles import Role
from trainer.data.cache import digest
from trainer.data.rows import Column, Row
from trainer.errors import ConfigError
from trainer.task import Sampling
from trainer.tasks.pretrained import PretrainedTask
from trainer.utils.console import log
from trainer.utils.formatting import counted

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.tasks.hf.classifier import ClassifierLoss
    from trainer.tasks.hf.labelled_texts import LabelledTexts


@dataclass(eq=False, kw_only=True)
class Classify(PretrainedTask):
    """`kind=auto` takes labels for a quantity if they are numbers and any has a fraction."""

    per_task_key = "classify"
    model_kind = "SequenceClassification"
    trains_head = True

    text: Annotated[str | list[str], Role.NAME] = "text"
    label: Annotated[str, Role.NAME, Role.LABELLED_DATA] = "label"
    kind: Literal["auto", "classes", "regression"] = "auto"

    @cached_property
    def preprocessor(self) -> LabelledTexts:
        from trainer.tasks.hf.labelled_texts import LabelledTexts

        texts = [self.text] if isinstance(self.text, str) else self.text
        if len(texts) not in (1, 2):
            raise ConfigError("task.text must name one column, or two as task.text=[a,b].")
        columns = [*(Column(name, "task.text") for name in texts), Column(self.label, "task.label")]
        return LabelledTexts(self.model_source, self.max_length, columns, self.kind)

    @cached_property
    def objective(self) -> ClassifierLoss:
        from trainer.tasks.hf.classifier import ClassifierLoss

        return ClassifierLoss(self.classes)

    @property
    def classes(self) -> list[str] | None:
        """The label names in the order of the model's outputs; `None` for regression."""
        return self.splits.training_facts()["classes"]

    def adapt_config(self, config: Any) -> None:
        names = self.classes or [self.label]
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.classes else "regression"
        # A decoder finds the end of each text by its padding, so it must know the token.
        config.pad_token_id = config.get_text_config().pad_token_id = self.model_source.pad_id
        if hasattr(config, "use_cache"):
            config.use_cache = False

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        return self.objective.evaluate(model, batch)

    def default_monitor(self) -> str:
        return f"val/{self.metric_names()[0]}"

    def describe(self) -> dict[str, str]:
        labels = self.preprocessor.describe(self.splits.training_rows(), bool(self.columns))
        return super().describe() | labels

    # Checkpoints

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() | {"label names": digest(self.classes)}

    def assets(self) -> dict[str, Any]:
        own = {"classes": self.classes, "model_classes": self.preprocessor.model_classes}
        return super().assets() | own | {"texts": len(self.preprocessor.input_columns)}

    def restore(self, assets: dict[str, Any]) -> None:
        super().restore(assets)
        self.preprocessor.model_classes = assets["model_classes"]
        trained_as = "classes" if assets["classes"] else "regression"
        if self.kind not in ("auto", trained_as):
            raise ConfigError(
                f"The run was trained with task.kind={trained_as}. Leave it as it was."
            )
        if (texts := assets.get("texts")) not in (None, len(self.preprocessor.input_columns)):
            raise ConfigError(
                f"The run was trained on {counted(texts, 'text')} per row. Name as many columns "
                "in task.text."
            )

    def inherit(
        self, model: Any, weights: dict[str, Tensor], assets: dict[str, Any]
    ) -> dict[str, Tensor]:
        from trainer.tasks.hf.classifier import with_shared_classes

        weights = super().inherit(model, weights, assets)
        before, now = assets["classes"] or [], self.classes or []
        return weights if before == now else with_shared_classes(model, weights, before, now)

    # After training

    def predict_rows(self, model: Any, rows: list[Row], sampling: Sampling) -> list[dict[str, Any]]:
        from trainer.tasks.hf.classifier import predict

        if sampling != Sampling():
            raise ConfigError("A classifier writes no text. Leave out the options for generating.")
        return predict(model, self.preprocessor, rows, self.objective)

    def export(self, model: Any, folder: Path, adapter: bool) -> None:
        # A pipeline should pad and truncate as training did.
        self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(self.model_source.pad_id)
        self.tokenizer.padding_side = "left" if self.preprocessor.pads_left else "right"
        self.tokenizer.model_max_length = self.preprocessor.token_limit
        super().export(model, folder, adapter)
        if adapter:
            # The config has its own folder, or it would be taken for that of a whole model.
            model.config.architectures = [type(model.get_base_model()).__name__]
            model.config.save_pretrained(folder / "config")
            log.info(
                "An adapter has no place for label names, so they are in its config folder. Load "
                "it with AutoModelForSequenceClassification.from_pretrained(OUT, "
                "config=AutoConfig.from_pretrained(OUT + '/config'))."
            )


TASK = Classify
