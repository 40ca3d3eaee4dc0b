"""The default task: a small transformer that predicts the next character of any text."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import ConfigError, DataError
from trainer.task import Sampling, Task
from trainer.tasks.characters.model import Shape, Transformer
from trainer.tasks.characters.span import AdaptiveSpan
from trainer.tasks.characters.text import UNKNOWN, Blocks, Text
from trainer.utils.console import log
from trainer.utils.validation import Count, Fraction, NotNegative, Rule

# A ramp of 1 has no slope at whole distances, so a span could never start to grow.
Ramp = Annotated[int, Rule("a whole number of at least 2", lambda value: value >= 2)]


class CharLM(Task):
    def __init__(
        self,
        train: str | list[str] | None = None,
        val: str | list[str] | None = None,
        val_fraction: Fraction | None = None,
        context: Count = 64,
        layers: Count = 3,
        heads: Count = 4,
        width: Count = 96,
        positions: Literal["rotary", "learned"] = "rotary",
        dropout: Fraction = 0.0,
        adaptive_span: bool = False,
        span_ramp: Ramp | None = None,
        span_penalty: NotNegative | None = None,
    ) -> None:
        rotary = positions == "rotary"
        if width % (multiple := heads * (1 + rotary)):
            raise ConfigError(f"With {heads} heads, task.width must be a multiple of {multiple}.")
        if val is not None and val_fraction is not None:
            raise ConfigError("task.val_fraction has no effect with task.val. Give one of them.")
        if not adaptive_span and (span_ramp, span_penalty) != (None, None):
            raise ConfigError("task.span_ramp and task.span_penalty need task.adaptive_span=true.")
        self._train, self._val = train, val
        self._held_out = 0.0 if val is not None else 0.1 if val_fraction is None else val_fraction
        ramp = (span_ramp or 32) if adaptive_span else None
        self._shape, self._dropout = Shape(context, layers, heads, width, rotary, ramp), dropout
        self._span_penalty = 2e-6 if span_penalty is None else span_penalty

    # Data

    @cached_property
    def _text(self) -> Text:
        if self._train is None:
            return Text.of_python_manual()
        return Text.of_files(self._train, "task.train")

    @cached_property
    def _val_text(self) -> Text | None:
        return None if self._val is None else Text.of_files(self._val, "task.val")

    @cached_property
    def vocabulary(self) -> str:
        return self._text.alphabet

    @property
    def _cut(self) -> int:
        return int(len(self._text.codes) * (1 - self._held_out))

    def dataset(self, split: str) -> Blocks | None:
        if split == "val" and self._val_text:
            text, codes = self._val_text, self._val_text.codes
            self._warn_of_unknown(text.alphabet, "task.val", "left out of the loss")
        elif split == "val" and not self._held_out:
            return None
        else:
            text = self._text
            codes = text.codes[: self._cut] if split == "train" else text.codes[self._cut :]
        if len(codes) < 2:
            raise DataError(
                f"{len(text.codes)} characters are too few to train and validate on. "
                "Give more text, or task.val_fraction=0."
            )
        return Blocks(codes, text.alphabet, self.vocabulary, self._shape.context)

    def collate(self, rows: list[Any]) -> tuple[Tensor, Tensor]:
        ids = np.stack(rows)
        return torch.from_numpy(ids[:, :-1].clip(0)), torch.from_numpy(ids[:, 1:].copy())

    def weight(self, batch: tuple[Tensor, Tensor]) -> float:
        return int(np.count_nonzero(batch[1].numpy() != UNKNOWN))

    # Training

    def build_model(self) -> nn.Module:
        return Transformer(len(self.vocabulary), self._shape, self._dropout)

    def loss(self, model: Transformer, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        logits = model(inputs).flatten(0, 1)
        return functional.cross_entropy(logits, targets.flatten(), ignore_index=UNKNOWN)

    def penalty(self, model: Transformer) -> Tensor | None:
        costs = [span.cost() for span in self._spans(model)]
        return self._span_penalty * torch.stack(costs).sum() if costs else None

    def after_update(self, model: Transformer) -> None:
        for span in self._spans(model):
            span.clamp()

    def _spans(self, model: Any) -> list[AdaptiveSpan]:
        return [block.attention.span for block in model.blocks] if self._shape.span_ramp else []

    # Metrics

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return {"bpc": loss / math.log(2)}

    def metric_names(self) -> Sequence[str]:
        return ["bpc"]

    def train_metrics(self, model: Transformer, loss: float) -> dict[str, float]:
        values = {"train/bpc": loss / math.log(2)}
        if spans := [span.spans() for span in self._spans(model)]:
            values["span_avg"] = statistics.fmean(mean for mean, _ in spans)
            values["span_max"] = max(longest for _, longest in spans)
        return values

    def describe(self) -> dict[str, str]:
        source = "Python's reference manual" if self._train is None else self._train
        size = f"{len(self._text.codes):,} characters, {len(self.vocabulary)} symbols"
        held_out = f"; the last {self._held_out * 100:g}% validates" if self._held_out else ""
        return {"text": f"{source}: {size}{held_out}"}

    # Checkpoints

    def fingerprint(self) -> dict[str, str]:
        shape = self._shape
        return {
            "training data": f"{self._text.checksum}/{self._cut}/{shape.context}",
            "validation data": self._val_text.checksum if self._val_text else "",
            # No tensor's shape shows these.
            "model": f"{shape.heads} heads, {'rotary' if shape.rotary else 'learned'} positions",
        }

    def assets(self) -> dict[str, Any]:
        return {"vocabulary": self.vocabulary}

    def restore(self, assets: dict[str, Any]) -> None:
        self.vocabulary = assets["vocabulary"]

    def inherit(
        self, model: Transformer, weights: dict[str, Tensor], assets: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Each character keeps its embedding, wherever it stands in the new vocabulary."""
        old, table = weights.get("embedding.weight"), model.embedding.weight.detach().clone()
        if old is None or "vocabulary" not in assets or old.shape[1] != table.shape[1]:
            return weights
        for character, row in zip(assets["vocabulary"], old, strict=True):
            if character in self.vocabulary:
                table[self.vocabulary.index(character)] = row
        return weights | {"embedding.weight": table, "head.weight": table}

    # After training

    def predict_text(self, model: Transformer, text: str, sampling: Sampling) -> str:
        self._warn_of_unknown(text, "The prompt", "skipped")
        known = [self.vocabulary.index(each) for each in text if each in self.vocabulary]
        ids = known or [max(0, self.vocabulary.find("\n"))]
        start, device = len(ids), model.head.weight.device
        temperature = 0.8 if sampling.temperature is None else sampling.temperature
        for _ in range(sampling.max_new_tokens or 400):
            recent = torch.tensor([ids[-self._shape.context :]], device=device)
            logits = model(recent)[0, -1].float().cpu()
            count = min(sampling.top_k or len(logits), len(logits)) if temperature else 1
            likeliest, choices = logits.topk(count)
            chances = ((likeliest - likeliest[0]) / max(temperature, 1e-6)).softmax(-1)
            ids.append(int(choices[torch.multinomial(chances, 1)]))
        return text + "".join(self.vocabulary[index] for index in ids[start:])

    def export(self, model: Transformer, folder: Path, adapter: bool) -> None:
        super().export(model, folder, adapter)
        (folder / "vocabulary.json").write_text(json.dumps(list(self.vocabulary)), encoding="ascii")

    def _warn_of_unknown(self, text: str, source: str, fate: str) -> None:
        if unknown := "".join(sorted(set(text) - set(self.vocabulary))):
            log.warning(
                "%s has %d symbols that the training text lacks. They are %s: %r",
                *(source, len(unknown), fate, unknown[:40]),
            )
