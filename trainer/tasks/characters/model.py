"""A small decoder-only transformer: pre-norm, no biases, tied embeddings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.tasks.characters.span import AdaptiveSpan


@dataclass(frozen=True)
class Shape:
    context: int
    layers: int
    heads: int
    width: int
    rotary: bool
    span_ramp: int | None  # None gives plain attention over the whole context.


class Transformer(nn.Module):
    def __init__(self, symbols: int, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, shape.width)
        self.positions = None if shape.rotary else nn.Embedding(shape.context, shape.width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(shape, dropout) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width, bias=False)
        self.head = nn.Linear(shape.width, symbols, bias=False)
        self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # Each block adds twice to the residual stream, which should not grow with depth.
                depth = 2 * shape.layers if name.endswith("out.weight") else 1
                nn.init.normal_(weight, std=0.02 / math.sqrt(depth))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        if self.positions is not None:
            x = x + self.positions.weight[: ids.shape[1]]
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


class Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(shape.width, bias=False)
        self.attention = Attention(shape, dropout)
        self.mlp_norm = nn.LayerNorm(shape.width, bias=False)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width, bias=False)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)))
        return x + self.dropout(self.mlp_out(hidden))


class Attention(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = shape.heads, dropout
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)
        self.rotary = Rotary(shape.context, shape.width // shape.heads) if shape.rotary else None
        ramp = shape.span_ramp
        self.span = AdaptiveSpan(shape.heads, shape.context, ramp) if ramp else None

    def forward(self, x: Tensor) -> Tensor:
        parts = [part.unflatten(-1, (self.heads, -1)) for part in self.qkv(x).chunk(3, dim=-1)]
        if self.rotary:
            parts[:2] = map(self.rotary, parts[:2])
        query, key, value = (part.transpose(1, 2) for part in parts)
        dropout = self.dropout if self.training else 0.0
        if self.span:
            mixed = self.span(query, key, value, dropout)
        else:
            attend = functional.scaled_dot_product_attention
            mixed = attend(query, key, value, dropout_p=dropout, is_causal=True)
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Rotary(nn.Module):
    """Turns pairs of features by an angle that grows with the position (Su et al. 2021)."""

    cos: Tensor
    sin: Tensor

    def __init__(self, context: int, size: int) -> None:
        super().__init__()
        angles = torch.arange(context)[:, None, None] * 10_000 ** -(torch.arange(0, size, 2) / size)
        self.register_buffer("cos", torch.cat([angles.cos(), angles.cos()], -1), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], -1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        length, swapped = x.shape[1], x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos[:length], swapped, self.sin[:length]).to(x.dtype)
