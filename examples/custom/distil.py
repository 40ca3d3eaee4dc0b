"""A small classifier learns from a teacher's answers (Hinton et al. 2015, arXiv 1503.02531).

The texts need no labels. Teacher and student must have the same tokenizer. From this folder:

trainer task=custom task.name=distil.Distil task.train=texts.csv \\
        task.model=sentence-transformers/all-MiniLM-L6-v2 \\
        task.teacher=distilbert/distilbert-base-uncased-finetuned-sst-2-english
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForSequenceClassification

import trainer


@dataclass(kw_only=True)
class Distil(trainer.PretrainedTask):
    model_kind = "SequenceClassification"
    input_columns = ("text",)

    teacher: str
    temperature: float = 2.0

    @cached_property
    def teacher_model(self) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(self.teacher)

    def frozen_models(self) -> dict[str, Any]:
        return {"teacher": self.teacher_model}

    def adapt_config(self, config: Any) -> None:
        of_teacher = self.teacher_model.config
        config.id2label, config.label2id = of_teacher.id2label, of_teacher.label2id

    def tokenize(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": self.tokenizer(row["text"], truncation=True)["input_ids"]}

    def loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, dict[str, Any]]:
        own, taught = (each(**batch).logits.float() for each in (model, self.teacher_model))
        softened = [(logits / self.temperature).log_softmax(-1) for logits in (own, taught)]
        loss = self.temperature**2 * kl_div(*softened, reduction="batchmean", log_target=True)
        return loss, {"agreement": (own.argmax(-1) == taught.argmax(-1)).float().mean()}

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        best = model(**batch).logits.argmax(-1).tolist()
        return {"label": [model.config.id2label[number] for number in best]}
