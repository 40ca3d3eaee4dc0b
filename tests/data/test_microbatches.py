import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.microbatches import Splitter
from trainer.data.sampler import Sampler

LENGTHS = st.lists(st.integers(1, 60), min_size=1, max_size=40).map(np.array)


@given(LENGTHS, st.integers(1, 5), st.integers(0, 50), st.none() | st.integers(60, 300))
def test_a_plan_by_length_has_each_row_once_within_the_cap_and_in_balance(
    lengths, ranks, cost, cap
):
    splitter = Splitter(ranks, lengths=lengths, pass_cost=cost, max_tokens=cap)
    plan = splitter.split(np.arange(len(lengths)))
    batches = [batch for own in plan for batch in own]
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(0 < len(batch) * lengths[batch].max() <= (cap or np.inf) for batch in batches)
    tokens = [sum(lengths[batch].sum() for batch in own) for own in plan]
    assert max(tokens) - min(tokens) <= lengths.max()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(0, 40))
def test_no_other_cut_is_cheaper(lengths, cost):
    def price(batches):
        return sum(len(batch) * max(batch) + cost for batch in batches)

    array, ordered = np.array(lengths), sorted(lengths)
    (plan,) = Splitter(lengths=array, pass_cost=cost).split(np.arange(len(lengths)))
    inner = range(1, len(lengths))
    cuts = [c for count in range(len(lengths)) for c in itertools.combinations(inner, count)]
    assert price([array[batch] for batch in plan]) == min(price(np.split(ordered, c)) for c in cuts)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9))
def test_an_even_plan_keeps_the_order(rows, ranks, passes):
    plan = Splitter(ranks, passes).split(np.arange(rows))
    assert list(np.concatenate([batch for own in plan for batch in own])) == list(range(rows))
    assert all(len(own) <= passes and all(map(len, own)) for own in plan)


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 70), st.integers(1, 70))
def test_seeking_continues_the_stream_of_rows_at_any_batch_size(rows, size, position, more):
    stream = np.concatenate([np.random.default_rng([3, e]).permutation(rows) for e in range(160)])
    order = Sampler(rows, size, seed=3)
    steps = order.steps_between(position, position + more)
    batches = list(itertools.islice(order.batches(position), steps))
    taken = np.concatenate(batches)
    assert list(taken) == list(stream[position : position + len(taken)])
    assert len(taken) - len(batches[-1]) < more <= len(taken)


def test_a_seek_does_not_replay_earlier_epochs():
    assert len(next(Sampler(10, 4, seed=0).batches(10**18 + 8))) == 2
