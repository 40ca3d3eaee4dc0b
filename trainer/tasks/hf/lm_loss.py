"""A language model's loss, with logits only for the positions that have a label.

The vocabulary projection is often the largest layer, and padding and prompts need none of it.
Only its input is reduced, so whatever a model does to its logits afterwards still happens.
"""

import math
import threading
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.tasks.hf.loss import Batch, Loss
from trainer.tasks.hf.preprocessor import Preprocessor
from trainer.tasks.hf.tokens import TokenRow

_wanted = threading.local()  # DataParallel runs its replicas in threads.


class TokenLoss(Loss):
    """A batch has the model's own arguments, and the flat `positions` that predict a label."""

    metric_names = ("perplexity",)
    skips_logits = False

    @abstractmethod
    def loss_on_labelled_positions(self, model: Any, batch: Batch) -> Tensor: ...

    @abstractmethod
    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        """Two rows of unequal length, made of these tokens."""

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        if self.skips_logits:
            return self.loss_on_labelled_positions(model, batch)
        return _own_output(model, batch).loss

    def expected_loss(self, model: Any, batch: Batch) -> Tensor:
        return _own_output(model, batch).loss

    @torch.no_grad()
    def try_skipping_logits(self, model: Any, preprocessor: Preprocessor) -> None:
        """Skips the logits without a label from now on, if a trial gives the expected loss."""
        size = min(len(preprocessor.tokenizer), model.get_input_embeddings().weight.shape[0])
        batch = preprocessor.collate(self.trial_rows([size * n // 7 for n in (3, 5, 2, 4)]))
        expected, self.skips_logits = self.expected_loss(model, batch), False
        if (projection := model.get_output_embeddings()) is None:
            return
        hook = projection.register_forward_pre_hook(_keep_wanted)
        # A model may do something else with its logits' shape, or be unable to shift its labels.
        with suppress(AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            self.skips_logits = _same(self.loss_on_labelled_positions(model, batch), expected)
        if not self.skips_logits:
            hook.remove()

    def weight(self, batch: Batch) -> float:
        return len(batch["positions"])

    def metrics(self, loss: float, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        return {"perplexity": math.inf if loss > 700 else math.exp(loss)}

    def describe(self) -> dict[str, str]:
        slower = {"loss": "the model's own, with logits for every position"}
        return {} if self.skips_logits else slower


class CausalLoss(TokenLoss):
    def loss_on_labelled_positions(self, model: Any, batch: Batch) -> Tensor:
        # No token sees the padding after it, and attention is faster without a mask.
        positions = batch["positions"]
        targets = batch["labels"].flatten()[positions + 1]
        return _loss_at(model, {"input_ids": batch["input_ids"]}, positions, targets)

    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        return [
            {"input_ids": ids, "trained": [0, 0, 1, 1]},
            {"input_ids": ids[:2], "trained": [0, 1]},
        ]

    def expected_loss(self, model: Any, batch: Batch) -> Tensor:
        output, labels = _own_output(model, batch), batch["labels"]
        # The decoders of BART and its kin expect labels that are already shifted.
        if _same(output.loss, cross_entropy(output.logits.transpose(1, 2), labels)):
            return cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return output.loss


class Seq2SeqLoss(TokenLoss):
    def loss_on_labelled_positions(self, model: Any, batch: Batch) -> Tensor:
        labels, positions = batch["labels"], batch["positions"]
        inputs = {
            "input_ids": batch["input_ids"],
            "attention_mask": batch["attention_mask"],
            "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels),
        }
        return _loss_at(model, inputs, positions, labels.flatten()[positions])

    def trial_rows(self, ids: list[int]) -> list[TokenRow]:
        return [{"input_ids": ids, "labels": ids[:2]}, {"input_ids": ids[2:], "labels": ids[1:]}]


def _own_output(model: Any, batch: Batch) -> Any:
    inputs = {name: tensor for name, tensor in batch.items() if name != "positions"}
    return model(**inputs, use_cache=False)


def _keep_wanted(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    positions = getattr(_wanted, "positions", None)
    if positions is None:
        return None
    return (inputs[0].flatten(0, 1).index_select(0, positions)[None], *inputs[1:])


def _loss_at(model: Any, inputs: Batch, positions: Tensor, targets: Tensor) -> Tensor:
    """The mean loss at these flat positions, for a model whose projection has the hook above."""
    _wanted.positions = positions
    try:
        logits = model(**inputs, use_cache=False).logits
    finally:
        _wanted.positions = None
    return cross_entropy(logits.squeeze(0).float(), targets)


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.float(), other.float(), rtol=1e-5, atol=1e-6)
