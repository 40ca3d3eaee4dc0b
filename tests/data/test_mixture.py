"""The order of a mixture, against a row-by-row account of what it must do."""

from itertools import islice

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data.mixture import MixedRows, MixtureSampler, phases_with

WEIGHTS = st.lists(st.sampled_from([0, 1e-4, 0.1, 1 / 3, 1, 7, 70]), min_size=4, max_size=4).filter(
    any
)
SIZES = {"a": 1, "b": 13, "c": 100, "d": 10**10}
ROWS = MixedRows({name: range(size) for name, size in SIZES.items()}, {}, {})


def sampler(phases, batch_size=50, seed=0):
    return MixtureSampler(len(ROWS), batch_size, seed, True, ROWS.spans, phases)


def phases_of(weights, earlier=(), rows_seen=0):
    return phases_with(dict(zip(SIZES, weights, strict=True)), earlier, 0, rows_seen)


def take(order, position, steps):
    return np.concatenate(list(islice(order.batches(position), steps)))


def of_source(rows, name):
    span = ROWS.spans[name]
    return (span.start <= rows) & (rows < span.stop)


@settings(max_examples=30)
@given(WEIGHTS, st.sampled_from([0, 12_345, 10**15]))
def test_the_shares_hold_to_a_few_rows_over_any_stretch(weights, position):
    rows = take(sampler(phases_of(weights)), position, 240)
    for name, weight in zip(SIZES, weights, strict=True):
        given_so_far = np.cumsum(of_source(rows, name))
        lead = given_so_far - weight / sum(weights) * np.arange(len(rows))
        assert np.ptp(lead) <= len(SIZES)
        assert weight or not given_so_far[-1]


@settings(max_examples=30)
@given(WEIGHTS, WEIGHTS, st.integers(1, 300), st.integers(1, 9))
def test_each_source_goes_on_through_its_own_epochs_when_weights_change(first, second, at, size):
    before = phases_of(first)
    after = sampler(phases_of(second, before, at), size)
    rows = np.concatenate([take(sampler(before, 1), 0, at), take(after, at, 60)])
    assert rows.tolist() == take(sampler(after.phases, 1), 0, len(rows)).tolist()
    for name in SIZES:
        own = rows[of_source(rows, name)]
        alone = sampler(phases_of([other == name for other in SIZES] @ np.eye(4)), len(rows))
        assert own.tolist() == take(alone, 0, 1)[: len(own)].tolist()
        assert after.source_positions(len(rows))[name] == len(own)


def test_each_epoch_of_a_source_has_all_its_rows_in_a_new_order():
    rows = take(sampler(phases_of([1, 1, 1, 1])), 0, 16)
    first, second = (rows[of_source(rows, "c")] - ROWS.spans["c"].start).reshape(2, 100).tolist()
    assert sorted(first) == sorted(second) == list(range(100)) and first != second
    assert take(sampler(phases_of([1, 1, 1, 1]), seed=1), 0, 16).tolist() != rows.tolist()


def test_only_other_shares_start_a_phase():
    phases = phases_of([7, 3, 0, 0])
    assert phases_of([0.7, 0.3, 0, 0], phases, 33) == phases
    assert phases_of([7, 3, 0, 0], phases_of([1, 1, 1, 1], phases, 33), 33) == phases


def test_the_turns_that_checkpoints_rely_on_never_change():
    rows = take(sampler(phases_of([5, 3, 0, 2]), 10), 0, 1)
    assert "".join(ROWS.locate(row)[0] for row in rows) == "abadabadab"
