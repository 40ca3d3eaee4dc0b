"""What the parallel settings and a launcher's variables do, as far as one process can show."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.toys import QUICK, assert_same_weights, records, train
from trainer.errors import ConfigError
from trainer.parallel import data_parallel, selection
from trainer.parallel.launchers import RankInfo, first_host, launcher_rank
from trainer.runs import loaders

SHORT = [*QUICK, "optim=sgd", "optim.lr=0.1", "train.steps=4", "train.batch_size=11", "log.every=1"]
SRUN = {
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "MASTER_PORT": "1234",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def variables(monkeypatch):
    return lambda values: [monkeypatch.setenv(key, value) for key, value in values.items()]


@pytest.mark.parametrize(
    ("mode", "said"), [("ddp", "only one process"), ("fsdp", "only one process"), ("dp", "GPUs")]
)
def test_a_mode_without_the_means_says_that_it_trains_alone(tmp_path, mode, said):
    train(tmp_path / "plain", *SHORT)
    train(tmp_path / mode, *SHORT, f"parallel={mode}")
    assert said in (tmp_path / mode / "train.log").read_text()
    assert_same_weights(tmp_path / "plain", tmp_path / mode)


def test_data_parallel_weights_each_portion_by_its_targets(tmp_path, monkeypatch):
    """Without GPUs, the portions take turns on the CPU in place of torch's threads."""
    sizes = []

    def in_turn(self, use, portions):
        sizes.append([len(portion[0]) for portion in portions])
        losses, _ = zip(*(self.module(use, portion) for portion in portions), strict=True)
        return torch.cat(losses), {}

    train(tmp_path / "plain", *SHORT)
    for module in (selection, loaders, data_parallel):
        monkeypatch.setattr(module, "gpus_for", lambda *_: [0, 1, 2])
    monkeypatch.setattr(data_parallel.OverGpus, "forward", in_turn)
    train(tmp_path / "dp", *SHORT, "parallel=dp")
    assert sizes[0] == [4, 4, 3] and [1] in sizes
    assert_same_weights(tmp_path / "plain", tmp_path / "dp", 1e-6)
    losses = [records(tmp_path / each, "train/loss") for each in ("plain", "dp")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


@pytest.mark.parametrize(
    ("size", "word", "message"),
    [
        ("3", "parallel.nproc=2", "is 2, but the launcher started 3"),
        ("1", "parallel.nproc=2", "is 2, but the launcher started 1"),
        ("2", "parallel=single", "is one process"),
        ("2", "parallel=dp", "is one process"),
        ("two", "parallel=ddp", "WORLD_SIZE must be a whole number"),
        ("2", "parallel=ddp", "Set MASTER_ADDR"),
    ],
)
def test_what_contradicts_the_launcher_is_refused(tmp_path, variables, size, word, message):
    variables({"RANK": "0", "WORLD_SIZE": size, "MASTER_ADDR": ""})
    with pytest.raises(ConfigError, match=message):
        train(tmp_path / "run", *SHORT, word)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("more", "place"),
    [
        ({}, RankInfo(5, 8, 1, "tcp://gpu07:1234")),
        ({"MASTER_ADDR": "head"}, RankInfo(5, 8, 1, "tcp://head:1234")),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}, RankInfo(2, 4, 2, "env://")),
        ({"SLURM_STEP_NUM_TASKS": "", "SLURM_NTASKS": "8"}, None),  # the batch script itself
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_PTY_PORT": "1"}, None),
    ],
)
def test_srun_s_variables(variables, more, place):
    variables(SRUN | more)
    assert launcher_rank() == place


NAMES = st.from_regex(r"[a-z][a-z0-9.-]{0,6}", fullmatch=True)
NUMBERS = st.from_regex(r"[0-9]{1,3}", fullmatch=True)


@given(st.lists(st.tuples(NAMES, NUMBERS, st.sampled_from(["", "-999", ",7,9-12"])), min_size=1))
def test_the_first_host_of_any_node_list(groups):
    nodes = ",".join(f"{name}[{number}{rest}]" for name, number, rest in groups)
    assert first_host(nodes) == groups[0][0] + groups[0][1]
    assert first_host(f"login,{nodes}") == "login"
