"""The loss with in-batch negatives (Henderson et al. 2017, arXiv 1705.00652), and its metrics."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

NO_PASSAGE = 0  # This is the key of a hard negative that a row does not have.
RECALL_AT = (1, 10)
SIMILARITIES_AT_ONCE = 1 << 24


def in_batch_loss(encodings: dict[str, Tensor], scale: float) -> tuple[Tensor, dict[str, Tensor]]:
    """Each query picks its positive among all passages, by `scale` times the cosine.

    `passages` has each row's positive and then its hard negatives. `keys` identifies their texts.
    """
    queries, keys = normalize(encodings["query"], dim=-1), encodings["keys"]
    passages = normalize(encodings["passages"], dim=-1).flatten(0, 1)
    own = torch.arange(len(queries), device=queries.device) * keys.shape[1]
    # A copy of a query's own passage is no negative for it.
    ignored = (keys.flatten() == keys[:, :1]) | (keys.flatten() == NO_PASSAGE)
    ignored.scatter_(1, own[:, None], False)
    scores = (scale * queries @ passages.T).masked_fill(ignored, -torch.inf)
    return cross_entropy(scores, own), {"accuracy": (scores.argmax(1) == own).float().mean()}


def retrieval_metrics(encodings: dict[str, Tensor]) -> dict[str, float]:
    """Each query's positive is ranked among all the distinct passages. A tie counts against it."""
    keys, vectors = encodings["keys"], encodings["passages"].flatten(0, 1)
    distinct, places = keys.unique(return_inverse=True)
    first = torch.full_like(distinct, keys.numel())
    first.scatter_reduce_(0, places.flatten(), torch.arange(keys.numel()), "amin")
    passages, exists = normalize(vectors[first], dim=-1), distinct != NO_PASSAGE
    size, parts = max(1, SIMILARITIES_AT_ONCE // len(passages)), []
    for queries, own in zip(encodings["query"].split(size), places[:, :1].split(size), strict=True):
        scores = queries @ passages.T
        parts.append((exists & ~(scores < scores.gather(1, own))).sum(1))  # NaN ranks last too.
    ranks = torch.cat(parts).double()
    recalls = {f"recall_at_{k}": float((ranks <= k).double().mean()) for k in RECALL_AT}
    return {"mrr": float((1 / ranks).mean()), **recalls}
