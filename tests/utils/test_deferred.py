"""A deferred tensor acts as an ordinary one, and reads no more than it must."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trainer.utils.deferred import DeferredTensor, deferred, materialised

REARRANGEMENTS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.reshape(1, -1),
    lambda x: x.contiguous(),
    lambda x: x.bfloat16(),
    lambda x: x.double(),
    lambda x: torch.cat([x, x.clone()], -1),
    lambda x: torch.stack([x, x], 1),
    copy.deepcopy,
]


def deferring(tensor, reads=None):
    def read(start, stop):
        if reads is not None:
            reads.append(stop - start)
        return tensor.flatten()[start:stop].clone()

    return deferred(tensor, read)


@settings(max_examples=80)
@given(st.lists(st.sampled_from(REARRANGEMENTS), max_size=5))
def test_rearranging_reads_nothing_and_gives_torch_s_values(steps):
    reads, plain = [], torch.arange(210.0).view(7, 5, 6) / 3
    lazy = deferring(plain, reads)
    for step in steps:
        plain, lazy = step(plain), step(lazy)
    assert isinstance(lazy, DeferredTensor) and not reads
    torch.testing.assert_close(materialised(lazy), plain, rtol=0, atol=0)


def test_a_slice_of_a_cast_reads_only_that_slice():
    reads, plain = [], torch.randn(8, 5).bfloat16()
    shard = deferring(plain, reads).float().chunk(4)[2]
    assert torch.equal(shard.new_zeros(2, 5).copy_(shard), plain[4:6].float())
    assert reads == [10]


def test_a_write_reaches_views_but_not_earlier_copies():
    def changed(tensor, other):
        view, earlier = tensor.T, tensor.clone()
        tensor.copy_(other)
        tensor[1].mul_(2)
        return [each.tolist() for each in (view, earlier, other)]

    first, second = torch.randn(2, 3, 4)
    assert changed(deferring(first), deferring(second)) == changed(first.clone(), second)
    with pytest.raises(NotImplementedError, match="not yet loaded"):
        deferring(first).t_()


def test_a_model_of_them_converts_and_learns_like_an_ordinary_one():
    plain = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    plain[1].weight = plain[0].weight
    lazy = copy.deepcopy(plain)
    lazy[0].weight = lazy[1].weight = nn.Parameter(deferring(plain[0].weight.detach()))
    for model in (plain, lazy):
        model.double()(torch.tensor([1, 4])).square().sum().backward()
    assert isinstance(lazy[0].weight, DeferredTensor) and lazy[0].weight is lazy[1].weight
    assert torch.equal(lazy[0].weight.grad, plain[0].weight.grad)
    lazy[0].weight.data = torch.ones(2, 2)
    assert lazy[1].weight.tolist() == [[1, 1], [1, 1]]
