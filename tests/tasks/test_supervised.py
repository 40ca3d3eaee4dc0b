import json
import runpy
import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from tests.toys import ROOT, assert_same_run, assert_same_weights
from trainer.cli import execute


def points(rows=30, seed=0):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed))
    labels = inputs[:, :3].argmax(1)
    labels[::4] = -100
    return TensorDataset(inputs, labels)


FUNCTION = "task.loss._target_=torch.nn.functional.cross_entropy"
LINEAR = [
    "task=supervised",
    "task.model={_target_:torch.nn.Linear,in_features:4,out_features:3}",
    f"task.train._target_={__name__}.points",
    "log.to=[]",
]


def test_class_weights_and_ignored_targets_survive_accumulation(in_tmp):
    words = [f"task.val={{_target_:{__name__}.points,seed:1}}", "accum=fixed", "accum.steps=7"]
    words += ["task.loss.weight=[1,5,0.2]", "optim=sgd"]
    summary = trainer.run(
        [*LINEAR, *words, "optim.lr=0.1", "sched=constant", "train.clip_norm=null"]
    )
    torch.manual_seed(0)
    model, loss = nn.Linear(4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
    optimizer, (inputs, labels) = torch.optim.SGD(model.parameters(), 0.1, 0.9), points().tensors
    for _ in range(3):
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
    assert_same_weights(summary.run_dir, dict(model.state_dict()), 1e-6)
    inputs, labels = points(seed=1).tensors
    right = (model(inputs).argmax(1) == labels)[labels >= 0]
    assert summary.metrics["val/accuracy"] == pytest.approx(right.float().mean().item())
    assert summary.metrics["val/loss"] == pytest.approx(loss(model(inputs), labels).item())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("task.model.in_feature=4", "Did you mean task.model.in_features"),
        ("task.model._target_=torch.nn.Lineer", "Did you mean Linear"),
        ("task.train={_target_:torch.ones,_args_:[9]}", "rows of .input, target."),
        ("task.model=resnet", "task.model._target_="),
        ("task.loss.reduction=sum", "must be a mean"),
        (f"{FUNCTION} task.loss._partial_=true task.loss.reduction=sum", "must be a mean"),
        (FUNCTION, "task.loss._partial_=true"),
        ("optim._target_=torch.optim.SGD", "with `name`"),
        ("task.val_fraction=0 eval.patience=2", "without validation data"),
        ("task.val_fraction=0 sched=plateau", "follows a validation metric"),
        ("eval.monitor=acuracy", "Did you mean val/accuracy"),
        ("accum.max_tokens=100", "need row lengths"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(in_tmp, words, complaint):
    with pytest.raises(trainer.TrainerError, match=complaint):
        trainer.run([*LINEAR, *words.split()])
    assert not list(in_tmp.iterdir())


def listed_points():
    return list(points())


def test_tensors_that_are_indexed_at_once_give_the_batches_of_single_rows(in_tmp):
    words = [*LINEAR, "train.batch_size=8", "accum=fixed", "task.val_fraction=0.3"]
    at_once = trainer.run(words)
    singly = trainer.run([*words, f"task.train._target_={__name__}.listed_points"])
    assert_same_run(at_once.run_dir, singly.run_dir)


def test_the_supervised_example(in_tmp, capsys):
    shutil.copytree(ROOT / "examples" / "supervised", in_tmp, dirs_exist_ok=True)
    assert execute(["--config-dir", "conf", "experiment=digits", "run_dir=run"]) == 0
    assert execute(["eval", "run"]) == 0
    result, summary = (
        json.loads(capsys.readouterr().out),
        json.loads((in_tmp / "run/summary.json").read_text()),
    )
    assert result["val/accuracy"] == summary["best"]["value"] > 0.95
    assert summary["rows"] == {"train": 1617, "val": 180}


def test_the_custom_example_from_python_and_from_the_command_line(in_tmp, capsys):
    shutil.copytree(ROOT / "examples" / "custom", in_tmp, dirs_exist_ok=True)
    summary = runpy.run_path("sorting.py", run_name="__main__")["summary"]
    assert summary.metrics["val/accuracy"] > 0.5
    assert execute(["export", str(summary.run_dir), "out"]) == 0
    assert (
        execute(["task=custom", "task.name=sorting.Sorting", "task.rows=100", "task.width=8"]) == 0
    )
