"""Predicts a class or a number from a text or a pair of texts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.cache import digest
from trainer.data.cells import text_of
from trainer.data.rows import Column, Row, RowSource, fold
from trainer.errors import ConfigError
from trainer.task import Sampling
from trainer.tasks.hf.base import FineTuning
from trainer.tasks.hf.encoding import encode
from trainer.tasks.hf.labels import LabelColumn
from trainer.tasks.hf.metrics import class_metrics, regression_metrics
from trainer.tasks.hf.predicting import report_truncation
from trainer.tasks.hf.tokens import TokenRow, TokenRows, Tokens, as_rows, by_length, mask_of, pad
from trainer.utils.batches import to_device
from trainer.utils.console import log
from trainer.utils.formatting import counted, quoted

ROWS_PER_PREDICTION, TOKENS_PER_PREDICTION = 64, 4096
CLASSES_LISTED = 6


@dataclass(eq=False, kw_only=True)
class Classify(FineTuning):
    """`kind=auto` takes labels for a quantity if they are numbers and any has a fraction."""

    model_kind = "SequenceClassification"

    text: str | list[str] = "text"
    label: str = "label"
    kind: Literal["auto", "classes", "regression"] = "auto"

    def columns_to_read(self) -> list[Column]:
        texts = [self.text] if isinstance(self.text, str) else self.text
        if len(texts) not in (1, 2):
            raise ConfigError("task.text must name one column, or two as task.text=[a,b].")
        return [*(Column(name, "task.text") for name in texts), Column(self.label, "task.label")]

    @cached_property
    def classes(self) -> list[str] | None:
        """The label names in the order of the model's outputs; `None` for regression."""
        return self.restored["classes"] if self.restored else self._training_rows.facts["classes"]

    @property
    def _training_rows(self) -> TokenRows:
        rows = self.dataset("train")
        assert rows
        return rows

    # The data

    def example(self, row: Row) -> list[str]:
        columns = zip(row.values, self.input_columns, strict=False)
        return [text_of(value, row, column.name) for value, column in columns]

    def preparation_settings(self, split: str) -> Any:
        return [split, self.kind, self._model_classes() if split == "train" else self.classes]

    def survey(self, split: str, rows: Iterator[Row], folder: Path) -> dict[str, Any]:
        labels = LabelColumn(rows, self.label)
        if split != "train":
            classes = self.classes
        elif self.kind == "regression" or (self.kind == "auto" and labels.is_regression()):
            classes = None
        else:
            classes = labels.class_names(self._model_classes())
        np.save(
            folder / "targets.npy", labels.as_classes(classes) if classes else labels.as_numbers()
        )
        return {"classes": classes}

    def _model_classes(self) -> list[str]:
        """Those of the pretrained model's own head."""
        if self.restored:
            return self.restored["model_classes"]
        return [str(name) for _, name in sorted(self.pretrained.config.id2label.items())]

    def tokenise(self, examples: list[list[str]]) -> Tokens:
        if self.pretrained.config.is_encoder_decoder and (end := self.tokenizer.eos_token):
            # These models fail on a batch in which one text spells out their end token.
            spaced = f"{end[0]} {end[1:]}"
            examples = [[text.replace(end, spaced) for text in texts] for texts in examples]
        texts = zip(("text", "text_pair"), map(list, zip(*examples, strict=True)), strict=False)
        encoded, truncated = encode(self.tokenizer, self.token_limit, **dict(texts))
        # Some tokenizers make nothing of an empty text, and no model takes nothing.
        columns: dict[str, Any] = {
            "input_ids": [ids or [self.pad_id] for ids in encoded["input_ids"]]
        }
        if "token_type_ids" in encoded:
            columns["token_type_ids"] = [types or [0] for types in encoded["token_type_ids"]]
        return Tokens(columns, truncated)

    @cached_property
    def _pads_left(self) -> bool:
        """XLNet reads its last position. Other models count positions from the left."""
        return self.pretrained.config.model_type == "xlnet"

    def collate(self, rows: list[TokenRow]) -> dict[str, Tensor]:
        ids, left = [row["input_ids"] for row in rows], self._pads_left
        batch = {
            "input_ids": pad(ids, self.pad_id, left),
            "attention_mask": mask_of(ids, left).astype(np.int64),
        }
        if "token_type_ids" in rows[0]:
            batch["token_type_ids"] = pad([row["token_type_ids"] for row in rows], 0, left)
        if "labels" in rows[0]:
            labels = np.array([row["labels"] for row in rows])
            batch["labels"] = labels.astype(np.int64) if labels.dtype.kind == "i" else labels
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def describe(self) -> dict[str, str]:
        targets = self._training_rows.targets
        assert targets is not None
        how = "inferred; task.kind sets it" if self.kind == "auto" else "as task.kind says"
        if not self.classes:
            span = f"from {targets.min():g} to {targets.max():g}, mean {targets.mean():.3g}"
            return super().describe() | {"labels": f"regression ({how}), {span}"}

        counts = np.bincount(targets, minlength=len(self.classes))
        shares = [
            f"{quoted(self.classes[index])} {counts[index]:,} ({counts[index] / len(targets):.1%})"
            for index in np.argsort(-counts, kind="stable")
        ]
        if len(shares) > CLASSES_LISTED:
            shares[CLASSES_LISTED // 2 : -CLASSES_LISTED // 2] = ["..."]
        self._warn_of_doubtful_classes(self.classes, counts, first=targets[0])
        labels = f"{len(self.classes):,} classes ({how})"
        return super().describe() | {"labels": labels, "class balance": ", ".join(shares)}

    def _warn_of_doubtful_classes(self, names: list[str], counts: np.ndarray, first: int) -> None:
        first_spelling: dict[str, str] = {}
        for name in names:
            if (other := first_spelling.setdefault(fold(name), name)) != name:
                log.warning(
                    "The labels %s and %s count as two classes.", quoted(other), quoted(name)
                )
        if self.columns and np.flatnonzero(counts == 1).tolist() == [first]:
            log.warning(
                "Only the first row has the label %s. If that row is a header, remove task.columns "
                "and use the file's own names.",
                quoted(names[first]),
            )

    # The model

    def check_model(self) -> None:
        needed = self.tokenizer.num_special_tokens_to_add(len(self.input_columns) == 2)
        if self.token_limit < needed + len(self.input_columns):
            raise ConfigError(
                f"task.max_length={self.token_limit} leaves no room beside the model's {needed} "
                "special tokens. Raise it."
            )

    def configure(self, config: Any) -> None:
        names = self.classes or [self.label]
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
        config.problem_type = "single_label_classification" if self.classes else "regression"
        # A decoder finds the end of each text by its padding, so it must know the token.
        config.pad_token_id = config.get_text_config().pad_token_id = self.pad_id
        if hasattr(config, "use_cache"):
            config.use_cache = False

    def head_modules(self, model: Any) -> list[str]:
        return [
            name
            for name, module in model.named_children()
            if module is not model.base_model and next(module.parameters(), None) is not None
        ]

    def loss(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return self._loss(self._logits(model, batch), batch["labels"])

    def _logits(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        return model(**{k: v for k, v in batch.items() if k != "labels"}).logits.float()

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.classes:
            return nn.functional.cross_entropy(logits, labels)
        return nn.functional.mse_loss(logits[:, 0], labels)

    def evaluate(self, model: Any, batch: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        logits, labels = self._logits(model, batch), batch["labels"]
        predicted = logits.argmax(-1) if self.classes else logits[:, 0]
        return self._loss(logits, labels), {"predicted": predicted, "true": labels}

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        score = class_metrics if self.classes else regression_metrics
        return score(outputs["predicted"].cpu().numpy(), outputs["true"].cpu().numpy())

    def metric_names(self) -> Sequence[str]:
        return ("accuracy", "f1", "mcc") if self.classes else ("pearson", "spearman")

    def default_monitor(self) -> str:
        return f"val/{self.metric_names()[0]}"

    # Checkpoints

    def fingerprint(self) -> dict[str, str]:
        return super().fingerprint() | {"label names": digest(self.classes)}

    def assets(self) -> dict[str, Any]:
        own = {"classes": self.classes, "model_classes": self._model_classes()}
        return super().assets() | own | {"texts": len(self.input_columns)}

    def restore(self, assets: dict[str, Any]) -> None:
        super().restore(assets)
        trained_as = "classes" if assets["classes"] else "regression"
        if self.kind not in ("auto", trained_as):
            raise ConfigError(
                f"The run was trained with task.kind={trained_as}. Leave it as it was."
            )
        if (texts := assets.get("texts")) not in (None, len(self.input_columns)):
            raise ConfigError(
                f"The run was trained on {counted(texts, 'text')} per row. Name as many columns "
                "in task.text."
            )

    def inherit(
        self, model: Any, weights: dict[str, Tensor], assets: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Classes that both runs have keep their output weights; the others start afresh."""
        weights = dict(super().inherit(model, weights, assets))
        before, now = assets["classes"] or [], self.classes or []
        if before == now:
            return weights
        old_index = {name: index for index, name in enumerate(before)}
        shared = {index: old_index[name] for index, name in enumerate(now) if name in old_index}
        last = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)][-1]
        for key, fresh in model.get_submodule(last).state_dict(prefix=f"{last}.").items():
            if key in weights:
                old, weights[key] = weights[key], fresh.to("cpu", copy=True)
                weights[key][list(shared)] = old[list(shared.values())]
        log.info("init_from: the labels differ; %d of them keep their output weights", len(shared))
        return weights

    # After training

    def predict_text(self, model: Any, text: str, sampling: Sampling) -> dict[str, Any]:
        texts = text.split("\t") if len(self.input_columns) == 2 else [text]
        if len(texts) != len(self.input_columns):
            raise ConfigError(
                "This run reads pairs of texts. Put one tab between the two in --prompt, or give "
                "a file with --input."
            )
        return self.predict_rows(model, [Row(RowSource("--prompt"), 1, texts, {})], sampling)[0]

    @torch.no_grad()
    def predict_rows(self, model: Any, rows: list[Row], sampling: Sampling) -> list[dict[str, Any]]:
        if sampling != Sampling():
            raise ConfigError("A classifier writes no text. Leave out the options for generating.")
        tokens = self.tokenise([self.example(row) for row in rows])
        report_truncation(sum(tokens.truncated), self.token_limit)
        inputs = as_rows(tokens.columns)
        lengths = [len(row["input_ids"]) for row in inputs]
        answers: list[dict[str, Any]] = [{} for _ in rows]
        for chosen in by_length(lengths, ROWS_PER_PREDICTION, TOKENS_PER_PREDICTION):
            batch = to_device(self.collate([inputs[index] for index in chosen]), model.device)
            logits = self._logits(model.eval(), batch).cpu()
            scores, best = (logits.softmax(-1) if self.classes else logits).max(-1)
            for index, score, number in zip(chosen, scores.numpy(), best.tolist(), strict=True):
                label = {"label": self.classes[number]} if self.classes else {}
                answers[index] = label | {"score": float(str(score))}  # float32's digits, no more
        return answers

    def export(self, model: Any, folder: Path, adapter: bool) -> None:
        # So that a pipeline pads and truncates as training did.
        self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(self.pad_id)
        self.tokenizer.padding_side = "left" if self._pads_left else "right"
        self.tokenizer.model_max_length = self.token_limit
        super().export(model, folder, adapter)
        if adapter:
            # For the label names. Beside the adapter, it would be taken for a whole model's.
            model.config.architectures = [type(model.get_base_model()).__name__]
            model.config.save_pretrained(folder / "config")
            log.info(
                "An adapter has no place for label names, so they are in its config folder. Load "
                "it with AutoModelForSequenceClassification.from_pretrained(OUT, "
                "config=AutoConfig.from_pretrained(OUT + '/config'))."
            )
