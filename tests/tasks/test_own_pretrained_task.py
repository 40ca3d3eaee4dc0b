"""A user's subclass of PretrainedTask gets what the shipped tasks have."""

import json
import re
import shutil
import sys

import pytest
import transformers as hf

import trainer
from tests.release.answers import evaluation, printed
from tests.tiny_models import reviews, sums, tiny_model, write_csv, write_jsonl
from tests.toys import ROOT, assert_same_weights, records

QUIET = ["task=custom", "device=cpu", "log.to=[]", "train.batch_size=6"]


def manuals_example():
    page = (ROOT / "docs/your-own-task.md").read_text().partition("## A fine-tuning task")[2]
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def test_the_manuals_example_trains_shows_predicts_and_exports(in_tmp):
    (in_tmp / "reward.py").write_text(manuals_example())
    rows = [
        {"chosen": row["text"] + " great", "rejected": row["text"] + " sad"} for row in reviews(30)
    ]
    words = [
        *QUIET,
        "task.name=reward.Reward",
        f"task.model={tiny_model(in_tmp / 'bert', dropout=0.1)}",
    ]
    words += [f"task.train={write_csv(in_tmp / 'a.csv', rows)}", "task.lora=2", "train.steps=8"]
    assert "lr: 0.0005" in printed(*words, "--cfg", "job")
    assert printed("show", *words, "--rows=1").count("[CLS]") == 2
    words += ["optim=sgd", "optim.lr=0.5"]
    summary = trainer.run([*words, "run_dir=whole"])
    trainer.run([*words, "accum=fixed", "accum.steps=4", "run_dir=split"])
    assert_same_weights(in_tmp / "whole", in_tmp / "split", 1e-5)
    assert evaluation("whole")["val/loss"] == pytest.approx(summary.metrics["val/loss"], abs=1e-6)
    assert "train/accuracy" in summary.metrics
    printed("export", "whole", "export")
    score = hf.pipeline("text-classification", "export", function_to_apply="none")("a fine book")[
        0
    ]["score"]
    assert json.loads(printed("predict", "whole", "--prompt", "a fine book"))[
        "reward"
    ] == pytest.approx(score, abs=1e-5)


OWN_LM = """
import trainer
from helper import ENDING

class Own(trainer.PretrainedTask):
    model_kind, input_columns, target_columns = "CausalLM", ["prompt"], ["response"]

    def tokenize(self, row):
        prompt = self.tokenizer(row["prompt"] + "\\n").input_ids
        response = self.tokenizer(row["response"] + ENDING).input_ids
        return {"input_ids": prompt + response, "labels": [-100] * len(prompt) + response}
"""


def test_labels_alone_give_the_shipped_tasks_result_and_edited_code_gives_new_tokens(in_tmp):
    data = [
        f"task.model={tiny_model(in_tmp / 'gpt2', 'gpt2')}",
        f"task.train={write_jsonl(in_tmp / 'a.jsonl', sums(20))}",
    ]
    data += ["optim=sgd", "optim.lr=0.5", "train.steps=2", "accum=fixed", "accum.steps=3"]
    (in_tmp / "own.py").write_text(OWN_LM)
    for name, ending in (("edited", " it is so"), ("own", "</s>")):
        (in_tmp / "helper.py").write_text(f"ENDING = {ending!r}")
        trainer.run([*QUIET, "task.name=own.Own", *data, f"run_dir={name}"])
        del sys.modules["own"], sys.modules["helper"]
    trainer.run(
        [
            "task=causal_lm",
            *QUIET[1:],
            "task.prompt=prompt",
            "task.response=response",
            *data,
            "run_dir=shipped",
        ]
    )
    assert_same_weights(in_tmp / "own", in_tmp / "shipped", 1e-6)


def test_a_student_comes_to_agree_with_its_teacher(in_tmp):
    shutil.copy(ROOT / "examples/custom/distil.py", in_tmp)
    teacher = tiny_model(
        in_tmp / "teacher", seed=1, id2label={0: "no", 1: "yes"}, initializer_range=0.5
    )
    words = [
        *QUIET,
        "task.name=distil.Distil",
        f"task.teacher={teacher}",
        f"task.model={tiny_model(in_tmp / 'bert')}",
    ]
    words += [
        f"task.train={write_csv(in_tmp / 'a.csv', reviews(30))}",
        "optim.lr=0.01",
        "train.steps=30",
    ]
    trainer.run([*words, "eval.at_start=true", "run_dir=run"])
    losses = records(in_tmp / "run", "val/loss")
    assert evaluation("run")["val/loss"] == pytest.approx(
        min(losses[step] for step in losses if step), abs=1e-6
    )
    assert records(in_tmp / "run", "train/loss")[30] < records(in_tmp / "run", "train/loss")[10]
    assert json.loads(printed("predict", "run", "--prompt=a film"))["label"] in ("no", "yes")
