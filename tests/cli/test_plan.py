import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests import toys
from trainer.checkpoint.locate import find_checkpoint
from trainer.cli import execute
from trainer.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("in_tmp")

SHORT = ["train.batch_size=8", "train.epochs=3", "log.every=1", "eval.every=null"]


@pytest.fixture
def plan(capsys):
    def values(*words):
        capsys.readouterr()
        assert execute(["plan", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return values


@pytest.mark.parametrize(
    "words",
    [
        ["sched=cosine_warmup", "sched.num_warmup_steps=3", "optim.layer_decay=0.5"],
        ["sched=one_cycle", "optim=sgd", "optim.freeze=[embedding]"],
        [*toys.QUICK, "optim=muon", "train.ema=0.9"],
        [*toys.QUICK, "optim=adafactor"],
    ],
)
def test_the_plan_is_what_training_then_does(words, plan, in_tmp):
    planned = plan(*toys.TOY, *SHORT, *words, "run_dir=run")
    assert not list(in_tmp.iterdir())

    summary = toys.train(Path("run"), *SHORT, *words)
    assert (planned["steps"], planned["rows"]) == (summary.step, summary.rows)
    rates = [key for key in summary.metrics if key.startswith("lr")]
    assert [key for key in planned if key.startswith("lr")] == rates
    for key in rates:
        assert planned[key] == list(toys.records(Path("run"), key).values())

    checkpoint = find_checkpoint("run", "last")
    state = [v for own in checkpoint.read("optimizer")["state"].values() for v in own.values()]
    assert planned["memory"]["optimizer"] == sum(v.nbytes for v in state if torch.is_tensor(v))
    assert planned["memory"]["weights"] == sum(v.nbytes for v in checkpoint.read("model").values())
    assert (
        4 * sum(each["parameters"] for each in planned["groups"]) == planned["memory"]["gradients"]
    )


def test_a_resume_is_planned_while_the_run_is_live_and_changes_nothing(plan):
    run = Path("run")
    toys.train(run, *SHORT, *toys.QUICK, "train.stop_after=4")
    (run / "checkpoints" / ".staging-of-a-live-run").mkdir()
    changes = ["optim.lr=0.05", "train.steps=12"]
    with RunFolder(run).locked():
        before = toys.snapshot(run), sorted(run.rglob("*"))
        planned = plan("resume=run", *changes, "--plot", "lr.svg")
        assert (toys.snapshot(run), sorted(run.rglob("*"))) == before
    assert planned["changes"]["optim.lr"] == {"old": 0.001, "new": 0.05}
    assert "without the changes" in ElementTree.parse("lr.svg").getroot().itertext()

    toys.resume(run, *changes)
    assert dict(enumerate(planned["lr"], planned["first_step"])) == {
        step: lr for step, lr in toys.records(run, "lr").items() if step > 4
    }
    assert plan("resume=run", "--plot", "lr.png")["lr"] == []
    assert execute(["plan", "resume=run"]) == 0
    assert execute(["plan", "resume=run", "seed=1"]) == 2


def test_the_text_fits_80_columns_and_counts_the_processes(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = ["parallel=fsdp", "parallel.nproc=2", "accum=fixed", "accum.steps=2", "sched=plateau"]
    assert execute(["plan", *toys.TOY, *words, "train.batch_size=8", "train.steps=500"]) == 0
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert "2 processes x 2 micro-batches x 2 rows" in out and "in shards of" in out
    assert "cannot foresee" in " ".join(out.split()) and "█" * 60 in out


def test_state_that_cannot_be_measured_is_not_guessed(plan):
    assert plan(*toys.TOY, *toys.QUICK, "optim=lbfgs")["memory"]["optimizer"] is None
