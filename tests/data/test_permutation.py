"""The computed order and hold-out, and runs of more rows than could be listed."""

import json
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import trainer
from tests.toys import QUICK
from trainer.checkpoint import load_weights
from trainer.cli import execute
from trainer.data.permutation import computed_hold_out, shuffled_rows
from trainer.data.sampler import Sampler

HUGE = 10**10


@given(st.integers(1, 300), st.integers(1, 70), st.integers(0, 2**32 - 1), st.integers(0, 12))
def test_each_epoch_has_every_row_once_and_a_resume_is_a_seek(rows, size, seed, skipped):
    sampler = Sampler(rows, size, seed, computed=True)
    per_epoch = sampler.steps_per_epoch
    batches = list(islice(sampler.batches(0), 2 * per_epoch + 13))
    for epoch in (batches[:per_epoch], batches[per_epoch : 2 * per_epoch]):
        assert sorted(np.concatenate(epoch)) == list(range(rows))
    position = sampler.position_after(0, skipped)
    assert position == sum(map(len, batches[:skipped]))
    assert next(sampler.batches(position)).tolist() == batches[skipped].tolist()


@pytest.mark.parametrize("rows", [3, 5, 10, 37])
def test_every_pair_of_rows_is_as_likely_to_open_an_epoch(rows):
    starts = np.arange(20_000) * rows
    first, second = (shuffled_rows(starts + offset, rows, seed=1).tolist() for offset in (0, 1))
    counts = Counter(zip(first, second, strict=True))
    assert len(counts) == rows * (rows - 1)
    assert chisquare(list(counts.values())).pvalue > 1e-3


def test_neighbours_in_a_huge_order_are_unrelated():
    rows = shuffled_rows(np.arange(20_000), HUGE, seed=0)
    assert len(set(rows.tolist())) == len(rows)
    for digit in (rows * 10 // HUGE, rows % 10):
        assert chisquare(np.bincount(10 * digit[::2] + digit[1::2])).pvalue > 1e-3


def test_the_order_that_checkpoints_rely_on_never_changes():
    assert shuffled_rows([0, 1, HUGE], HUGE, seed=7).tolist() == [824077501, 8341877620, 6648719937]
    assert computed_hold_out(1000, 0.1, seed=7)["val"][[0, 1]].tolist() == [935, 969]


@given(st.integers(2, 500), st.floats(0.001, 0.99), st.integers(0, 9))
def test_a_hold_out_divides_the_rows_and_holds_a_smaller_one(rows, fraction, seed):
    def members(part):
        return part[np.arange(len(part))].tolist()

    train, val = computed_hold_out(rows, fraction, seed).values()
    assert sorted(members(train) + members(val)) == list(range(rows))
    assert len(train) and len(val) and abs(len(val) - fraction * rows) <= 1
    assert set(members(computed_hold_out(rows, fraction / 2, seed)["val"])) <= set(members(val))
    assert train[train.first(3)].tolist() == sorted(members(train))[:3]


class Numbers:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return torch.tensor([index / self.rows, index % 7 / 7]), torch.tensor([index % 3 / 3])


class Widths(Numbers):
    def __getitem__(self, index):
        return 1 + range(self.rows)[index] % 7


class Line(trainer.Task):
    def __init__(self, rows=HUGE, as_tensors=False):
        self.rows, self.as_tensors = rows, as_tensors

    def build_model(self):
        nn = torch.nn
        return nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1))

    def dataset(self, split):
        tensors = (torch.ones(1, width).expand(self.rows, width) for width in (2, 1))
        rows = torch.utils.data.TensorDataset(*tensors) if self.as_tensors else Numbers(self.rows)
        return rows if split == "train" else None

    def lengths(self, split):
        return Widths(self.rows)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()


def own_task(rows, *more):
    return ["task=custom", "task.name=tests.data.test_permutation.Line", f"task.rows={rows}", *more]


def supervised(rows):
    data = f"task.train={{_target_:tests.data.test_permutation.Numbers,rows:{rows}}}"
    model = "task.model={_target_:torch.nn.Linear,in_features:2,out_features:1}"
    loss = "task.loss._target_=torch.nn.MSELoss"
    return ["task=supervised", data, model, loss, f"task.val_fraction={20 / rows:.12f}"]


def train(folder, *words):
    return trainer.run([*QUICK, "device=cpu", "log.to=[]", f"run_dir={folder}", *words])


def same_weights(first, second):
    weights = load_weights(second)
    return all(value.equal(weights[name]) for name, value in load_weights(first).items())


@pytest.mark.parametrize(
    "words", [own_task(HUGE), own_task(HUGE, "task.as_tensors=true"), supervised(HUGE)]
)
def test_ten_billion_rows_train_and_resume_in_little_memory(tmp_path, words, capsys):
    words = [*words, "train.epochs=1"]
    train(tmp_path / "straight", *words, "train.stop_after=4")
    train(tmp_path / "resumed", *words, "train.stop_after=2")
    tracemalloc.start()
    try:
        trainer.run([f"resume={tmp_path / 'resumed'}", "train.stop_after=4"])
        assert tracemalloc.get_traced_memory()[1] < HUGE / 100
    finally:
        tracemalloc.stop()
    assert same_weights(tmp_path / "straight", tmp_path / "resumed")
    capsys.readouterr()
    assert execute(["show", f"resume={tmp_path / 'resumed'}", "--step", "200000000", "--json"]) == 0
    assert int(json.loads(capsys.readouterr().out.splitlines()[0])["source"].split()[1]) > 10**6
    assert execute(["plan", *QUICK, *words, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["lr"]) == 10_000


@pytest.mark.parametrize("words", [own_task(200), supervised(200)])
def test_a_run_with_the_stored_order_keeps_it_above_the_limit(tmp_path, words, monkeypatch, capsys):
    words = [*words, "train.steps=4"]
    straight = train(tmp_path / "straight", *words)
    train(tmp_path / "resumed", *words, "train.stop_after=2")
    monkeypatch.setattr("trainer.data.sampler.MOST_ROWS_STORED", 100)
    trainer.run([f"resume={tmp_path / 'resumed'}"])
    assert same_weights(tmp_path / "straight", tmp_path / "resumed")
    new = train(tmp_path / "new", *words)
    assert not same_weights(tmp_path / "straight", tmp_path / "new")
    for run in (straight, new) if "task=supervised" in words else ():
        capsys.readouterr()
        assert execute(["eval", str(run.run_dir), "--checkpoint", "last"]) == 0
        assert json.loads(capsys.readouterr().out)["val/loss"] == run.metrics["val/loss"]
