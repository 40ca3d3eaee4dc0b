"""What a callback can see and log through its `run`."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from tests import toys

WORDS = [*toys.QUICK, "train.batch_size=10", "train.steps=6"]


class Narrator(trainer.Callback):
    def on_step(self, run, loss):
        # The toy task notes the rows of each pass, and this step's pass is its latest.
        assert run.rows == list(run.task.seen[True][-1])
        run.log_text("rows", json.dumps(run.rows))

    def on_evaluate(self, run, metrics):
        assert run.rows == []
        run.log_text("verdict", "half a pair: \ud83d")


class Misuser(trainer.Callback):
    def __init__(self, name, text):
        self.arguments = name, text

    def on_start(self, run):
        run.log_text(*self.arguments)


def texts(run):
    lines = map(json.loads, Path(run, "texts.jsonl").read_text().splitlines())
    return [(line["step"], line["name"], line["text"]) for line in lines]


def test_rows_and_texts_do_not_depend_on_interruptions(in_tmp):
    words = [*WORDS, "accum=none", "eval.every=3", "log.to=[tensorboard]"]
    words += [f"callbacks.narrator._target_={__name__}.Narrator"]
    toys.train("whole", *words)
    whole = texts("whole")
    epoch = [row for _, _, text in whole[:3] for row in json.loads(text)]
    assert sorted(epoch) == list(range(23))
    assert whole[3] == (3, "verdict", "half a pair: \\ud83d")

    # The run stops at a step with no evaluation, and then between a step and its evaluation.
    toys.train("parts", *words, "train.stop_after=2", "checkpoint.keep=9")
    signal = ["callbacks.stop._target_=tests.toys.SignalAt", "callbacks.stop.step=3"]
    with pytest.raises(SystemExit):
        toys.resume("parts", *signal)
    assert texts("parts") == whole[:3]
    before = shutil.copytree("parts/checkpoints", "before")
    toys.resume("parts", "callbacks.stop=null", "train.stop_after=5")
    shutil.rmtree("parts/checkpoints")  # This is as if that launch had crashed before a save.
    Path(before).rename("parts/checkpoints")
    toys.resume("parts", "callbacks.stop=null")
    assert texts("parts") == whole
    events = EventAccumulator("parts/tensorboard", size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("rows")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("name", "text", "message"), [("a", 1, "not str and int"), ("step", "a", "the name 'step'")]
)
def test_a_text_that_the_trackers_cannot_take_is_refused(name, text, message, in_tmp):
    arguments = [f"_target_={__name__}.Misuser", f"name={name}", f"text={text}"]
    with pytest.raises(trainer.TrainerError, match=message):
        toys.train("run", *WORDS, *(f"callbacks.a.{each}" for each in arguments))
