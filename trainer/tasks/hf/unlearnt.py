"""Warns of a closing token that LoRA cannot teach, because the output layer stays frozen."""

import math
from typing import Any

import torch

from trainer.tasks.hf.causal_text import CausalPreprocessor
from trainer.utils.console import log

TRIAL = ("What is the capital of France?", "The capital of France is Paris.")
# Rows that pretraining never used start alike and get the same updates, so they stay alike.
LEAST_COSINE_OF_TWINS = 0.999
MOST_NORM_OF_A_BLANK_ROW = 0.01  # It is relative to the median row.
LEAST_CHANCE = 0.1  # It is relative to that of a token drawn at random.


@torch.no_grad()
def warn_of_unlearnt_closing(model: Any, preprocessor: CausalPreprocessor) -> None:
    ids = preprocessor.closed_reply(*TRIAL)[-preprocessor.token_limit :]
    head = model.get_output_embeddings()
    if not ids or head is None or max(ids) >= len(head.weight):
        return
    if _has_no_row_of_its_own(head.weight, ids[-1]) or _is_ruled_out(model, ids):
        log.warning(
            "%s has not learnt to write %s, which ends each reply, and LoRA leaves its output "
            "layer as it is. The tuned model may never stop. Start from an instruction-tuned "
            "model, train without task.lora, or use a template that ends a reply with another "
            "token.",
            preprocessor.source.name,
            preprocessor.tokenizer.convert_ids_to_tokens(ids[-1]),
        )


def _has_no_row_of_its_own(table: torch.Tensor, token: int) -> bool:
    norms = table.norm(dim=1).float()
    if norms[token] <= MOST_NORM_OF_A_BLANK_ROW * norms.median():
        return True
    cosines = (table @ table[token]).float() / (norms * norms[token]).clamp(min=1e-12)
    return int((cosines > LEAST_COSINE_OF_TWINS).sum()) > 1


def _is_ruled_out(model: Any, ids: list[int]) -> bool:
    """Whether the model finds the last token far less likely than chance, after a whole reply."""
    logits = model(input_ids=torch.tensor([ids[:-1]], device=model.device)).logits[0, -1]
    return float(logits.float().log_softmax(-1)[ids[-1]]) < math.log(LEAST_CHANCE / len(logits))
