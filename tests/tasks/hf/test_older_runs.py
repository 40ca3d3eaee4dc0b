"""A run keeps the tokens that it began with, and a refused resume says what has changed."""

import json
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

import trainer
from tests.release.answers import FIXTURES, printed
from tests.tiny_models import CHAT_TEMPLATE, sums, tiny_model, write_csv, write_jsonl
from trainer.checkpoint.locate import find_checkpoint
from trainer.errors import ConfigError
from trainer.tasks.hf import released
from trainer.tasks.pretrained import PretrainedTask

CASES = Path(__file__).parent / "chat/cases"


def start(model, data, folder, *words):
    task = ["task=causal_lm", f"task.model={model}", f"task.train={data}", "task.val_fraction=0"]
    trainer.run([*task, *words, "train.steps=4", "train.stop_after=1", f"run_dir={folder}"])


@pytest.fixture
def start_as_released(monkeypatch):
    """Starts a run with the frozen tokenisation, which the fixtures tie to the release's."""

    def started(*arguments, day=None):
        with monkeypatch.context() as patch:
            build = PretrainedTask.__post_init__

            def as_released(task):
                build(task)
                task._tokenise_as_saved({})

            patch.setattr(PretrainedTask, "__post_init__", as_released)
            patch.setattr(released.ReleasedConversations, "day", day)
            patch.setattr("trainer.tasks.hf.older_runs.OlderRun.assets", lambda self: {})
            start(*arguments)

    return started


def shown(run):
    return [json.loads(line) for line in printed("show", f"resume={run}", "--json").splitlines()]


@pytest.mark.parametrize(
    ("data", "form", "wrong"),
    [
        ("weight_zero", "task.messages=messages", ["five<|end|>", "four<|end|>"]),
        ("already_formatted", "task.text=text", ["<s>[INST] cat [/INST] kat</s></s>"]),
    ],
)
def test_a_released_run_keeps_its_wrong_tokens_and_is_warned(
    models, tmp_path, capsys, start_as_released, data, form, wrong
):
    run = tmp_path / "run"
    start_as_released(models("llama"), CASES / f"{data}.jsonl", run, form)
    for last_step in (2, 3):  # The second resume reads a checkpoint that this release wrote.
        capsys.readouterr()
        trainer.run([f"resume={run}", f"train.stop_after={last_step}"])
        assert "those of 1 of 1 rows are wrong, first at line 1" in capsys.readouterr().err
        assert "tokenisation" not in find_checkpoint(run, "last").read("assets")
    assert shown(run)[0]["trained"] == wrong


def test_only_a_released_run_trains_on_the_raw_json_of_a_file_with_another_extension(
    models, tmp_path, capsys, start_as_released
):
    data = write_jsonl(tmp_path / "a.jsonlines", [{"body": "one two"}, {"body": "three"}])
    start_as_released(models("gpt2"), data, tmp_path / "old", "task.text=body")
    start(models("gpt2"), data, tmp_path / "new", "task.text=body")
    for run, text in (("old", Path(data).read_text() + "</s>"), ("new", "one two</s>three</s>")):
        for last_step in (2, 3):
            capsys.readouterr()
            trainer.run([f"resume={tmp_path / run}", f"train.stop_after={last_step}"])
            is_warned = f"Warning: task.train: {data} looks like JSON" in capsys.readouterr().err
            assert is_warned == (run == "old")
        assert "".join(row["text"] for row in shown(tmp_path / run)) == text


def test_a_released_run_with_right_tokens_is_not_warned(
    models, tmp_path, capsys, start_as_released
):
    run = tmp_path / "run"
    start_as_released(
        models("llama"), CASES / "system_message.jsonl", run, "task.messages=messages"
    )
    trainer.run([f"resume={run}"])
    assert "release 0.1.0" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("lora_chat", "18 of 36"), ("packed_text", "20 of 60"), ("responses", "14 of 40")],
)
def test_the_runs_of_the_release_are_shown_with_a_warning(name, wrong, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "format-1" / name, tmp_path / "moved")
    moved = [f"task.train={folder}/train.jsonl", f"task.model={folder}/base"]
    moved += [f"task.val={path}" for path in folder.glob("val.*")]
    assert printed("show", f"resume={folder}/run", *moved)
    said = capsys.readouterr().err
    assert f"those of {wrong} rows are wrong" in said
    assert "is not what this run was trained with" not in said
    if name == "lora_chat":
        with pytest.raises(ConfigError, match=r"cannot take this task\.chat_template"):
            trainer.run([f"resume={folder}/run", *moved, f"task.chat_template={CASES}/plain.jinja"])


def test_a_released_run_resumes_with_the_date_that_its_template_wrote(tmp_path, start_as_released):
    model, run, day = tiny_model(tmp_path / "model", "llama"), tmp_path / "run", date(2024, 3, 2)
    dated = '{{ strftime_now("%d %b") }}' + CHAT_TEMPLATE
    (tmp_path / "model/chat_template.jinja").write_text(dated)
    start_as_released(model, CASES / "two_replies.jsonl", run, "task.messages=messages", day=day)
    (run / "train.log").write_text(f"{day + timedelta(1)} 00:00:01 It used yesterday's tokens.\n")
    trainer.run([f"resume={run}", "train.stop_after=2"])
    (run / "train.log").unlink()
    assert shown(run)[0]["text"].startswith("02 Mar<|user|>")


def test_a_refused_resume_says_whether_the_files_or_the_tokens_changed(models, tmp_path):
    rows, run = sums(12), tmp_path / "run"
    start(models("llama"), write_jsonl(tmp_path / "a.jsonl", rows), run, "task.messages=messages")
    assert find_checkpoint(run, "last").read("assets")["tokenisation"] == 2
    with pytest.raises(ConfigError, match="Its files are unchanged, but give other tokens"):
        trainer.run([f"resume={run}", f"task.chat_template={CASES}/plain.jinja"])
    write_jsonl(tmp_path / "a.jsonl", rows[1:])
    with pytest.raises(ConfigError, match="The content of its files has changed"):
        trainer.run([f"resume={run}"])
    cells = [{"messages": json.dumps(row["messages"])} for row in rows]
    saved_again = write_csv(tmp_path / "b.csv", cells)
    assert trainer.run([f"resume={run}", f"task.train={saved_again}"]).step == 4
