"""A tiny model and the steps that the optimizer and scheduler tests share."""

import json

import torch
from torch import nn

from trainer.checkpoint.encoding import decode, encode


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.mix(self.norm(x)).tanh()


class Net(nn.Module):
    """Like a transformer: an embedding, repeated blocks and a head. Odd sizes shard unevenly."""

    vocabulary = 7

    def __init__(self, sparse=False, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(self.vocabulary, 5, sparse=sparse)
        self.blocks = nn.ModuleList(Block(5) for _ in range(2))
        self.head = nn.Linear(5, self.vocabulary)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(model, tokens=None):
    tokens = torch.arange(Net.vocabulary) if tokens is None else tokens
    return nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % Net.vocabulary)


def take_step(model, optimizer):
    @torch.enable_grad()  # transformers' Adafactor calls it with gradients off
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    optimizer.step(closure)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_checkpoint(state):
    """`state` as a checkpoint gives it back: through JSON text, with contiguous new tensors."""
    encoded = encode(state, "state")
    tensors = {key: tensor.contiguous().clone() for key, tensor in encoded.tensors.items()}
    return decode(json.loads(json.dumps(encoded.tree)), lambda key, shape: tensors[key])
