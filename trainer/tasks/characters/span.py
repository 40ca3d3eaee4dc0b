"""Attention whose heads learn how far back to look."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.utils.torch_compat import unsharded

QUERIES_PER_CHUNK = 32


class AdaptiveSpan(nn.Module):
    """Causal attention under a soft mask whose length each head learns.

    From Sukhbaatar et al. 2019, "Adaptive Attention Span in Transformers" (arXiv 1905.07799).
    With limit S, ramp R and a head's z in [0, 1], a key at distance d is weighted by

        mask(d) = clamp((R + S·z − d) / R, 0, 1)

    before the softmax weights are renormalised. Keys beyond the longest span are not computed.
    Unlike the paper's, it attends within a row only: there is no cache across batches.

    In your own loop, add λ times `cost()` to the loss and call `clamp()` after each update.

    >>> attention = AdaptiveSpan(heads=2, limit=256)
    >>> query = key = value = torch.randn(1, 2, 256, 8)  # batch, heads, positions, size
    >>> attention(query, key, value).shape, attention.spans()
    (torch.Size([1, 2, 256, 8]), (32, 32))
    """

    def __init__(self, heads: int, limit: int, ramp: int = 32) -> None:
        super().__init__()
        self.limit, self.ramp = limit, ramp
        self.z = nn.Parameter(torch.zeros(heads))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
        length, chunk = query.shape[2], QUERIES_PER_CHUNK
        # Each chunk of queries sees its own keys, and enough earlier ones for the longest span.
        earlier = self._span(self.z.max()) - 1
        if chunk + earlier >= length:
            chunk, earlier = length, 0
        padding = -length % chunk
        queries = functional.pad(query, (0, 0, 0, padding)).unflatten(2, (-1, chunk))
        keys, values = (
            functional.pad(each, (0, 0, earlier, padding)).unfold(2, earlier + chunk, chunk)
            for each in (key, value)
        )
        scores = (queries * query.shape[-1] ** -0.5) @ keys
        weights = (scores + self._log_mask(queries.shape[2], chunk, earlier)).softmax(-1)
        weights = functional.dropout(weights, dropout).to(values.dtype)
        return (weights @ values.mT).flatten(2, 3)[:, :, :length]

    def cost(self) -> Tensor:
        return self.limit * self.z.mean()

    @torch.no_grad()
    def clamp(self) -> None:
        self.z.clamp_(0, 1)

    def spans(self) -> tuple[int, int]:
        """The mean and the longest span of the heads, in positions."""
        z = unsharded(self.z)
        return self._span(z.mean()), self._span(z.max())

    def _span(self, z: Tensor) -> int:
        share = torch.nan_to_num(z.detach()).clamp(0, 1).item()
        return min(self.limit, math.ceil(self.limit * share) + self.ramp)

    def _log_mask(self, chunks: int, chunk: int, earlier: int) -> Tensor:
        """Added to the scores, it equals multiplying by the mask and renormalising."""
        key_at = torch.arange(-earlier, chunk, device=self.z.device)
        distance = torch.arange(chunk, device=self.z.device)[:, None] - key_at
        mask = (self.ramp + self.limit * self.z[:, None, None, None] - distance) / self.ramp
        chunk_at = torch.arange(chunks, device=self.z.device)[:, None, None] * chunk
        visible = (distance >= 0) & (distance < self.limit) & (chunk_at + key_at >= 0) & (mask > 0)
        # The logarithm is taken away from 0, where its gradient would be NaN even if unused.
        return torch.where(visible, mask.clamp(1e-20, 1).log(), -math.inf)
