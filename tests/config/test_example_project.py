"""examples/project, used as its owner would use it."""

import logging
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from tests import toys
from trainer.cli import execute
from trainer.config.context import ConfigContext
from trainer.config.yaml_files import read_values
from trainer.runs.request import RunRequest
from trainer.utils.console import logger_set_to

PROJECT = ["--config-path", "configs", "--config-name", "train"]
SHORT = ["train.epochs=0.2", "logger=none"]  # That is 5 steps.


@pytest.fixture(autouse=True)
def project(in_tmp, monkeypatch):
    shutil.copytree(toys.ROOT / "examples/project", in_tmp, dirs_exist_ok=True)
    for name in ("LR", "PROJECT_ROOT"):
        monkeypatch.delenv(name, raising=False)
    yield
    OmegaConf.clear_resolver("half")


def train(*words):
    assert execute([*PROJECT, *words]) == 0


def script(*words):
    """`python -m src.train`, in this process. Hydra changes the root logger and its own state."""
    root, state = logging.getLogger(), Singleton.get_state()
    state["instances"] = dict(state["instances"])
    with pytest.MonkeyPatch.context() as patch, logger_set_to(root, root.level, root.handlers):
        patch.setattr(sys, "argv", ["src/train.py", *words])
        try:
            runpy.run_path("src/train.py", run_name="__main__")
        finally:
            Singleton.set_state(state)


def only(pattern):
    (found,) = Path().glob(pattern)
    return found


def test_the_command_and_the_script_give_one_run_in_the_projects_folder(monkeypatch):
    monkeypatch.setenv("LR", "3e-3")
    words = ["experiment=noisy", "model.first=20", *SHORT]
    train(*words)
    script(*words, "task_name=script")
    by_command, by_script = only("logs/digits/runs/*"), only("logs/script/runs/*")
    toys.assert_same_run(by_command, by_script)

    saved = read_values(by_command / "config.yaml")
    assert saved == read_values(by_script / "config.yaml")
    assert saved["task"]["model"] == {"_target_": "src.models.mlp.MLP", "first": 20, "second": 10}
    assert (saved["optim"]["lr"], saved["task"]["train"]["noise"]) == (0.003, 0.2)
    assert (saved["tags"], saved["notes"]) == (["noisy"], "big model, trained with adamw")
    assert (by_command / "scores/step-5.json").is_file()
    assert (by_script / "scores/step-5.json").is_file()


def test_a_moved_run_resumes_and_writes_where_it_is_now(capsys):
    train("model=big", *SHORT, "hydra.run.dir=whole")
    train("model=big", *SHORT, "train.stop_after=1")
    folder = only("logs/digits/runs/*")
    assert str(folder) not in (folder / "config.yaml").read_text()
    capsys.readouterr()

    folder.rename("a")
    assert execute(["resume=a", "train.stop_after=2"]) == 0
    Path("a").rename("b")
    train("resume=b", "train.stop_after=3")
    Path("b").rename("c")
    script("model=big", *SHORT, "+resume=c", "+train.stop_after=4")
    Path("c").rename("moved")
    train("model=big", *SHORT, "hydra.run.dir=moved", "resume=auto")

    messages = capsys.readouterr().err
    assert "moved/checkpoints/step-00000004" in messages and " -> " not in messages
    toys.assert_same_run(Path("moved"), Path("whole"))
    assert [path.parts[0] for path in sorted(Path().rglob("step-5.json"))] == ["moved", "whole"]


def test_its_sweep_goes_to_its_folder_and_the_printed_command_completes_it(capsys):
    words = ["hparams_search=grid", "optim.lr=0.02", "seed=${hydra:job.num}"]
    train(*words, *SHORT, "train.stop_after=2")
    again = shlex.split(capsys.readouterr().err.partition("To continue:\n")[2].splitlines()[0])
    assert execute(again[again.index("--config-path") - 1 :]) == 0
    sweep = only("logs/digits/sweeps/*")
    for number, width in enumerate([32, 128]):
        saved = read_values(sweep / f"{number}/config.yaml")
        assert (saved["seed"], saved["task"]["model"]["first"]) == (number, width)
        assert (sweep / f"{number}/scores/step-5.json").is_file()
    assert execute(["export", str(sweep / "1"), "exported"]) == 0


def test_its_debug_option_has_no_callbacks_and_a_folder_of_its_own():
    config = RunRequest.read(["debug=default"], ConfigContext((), "configs", "train")).config
    assert (config.callbacks, config.log.to) == ({}, [])
    assert "logs/debug/runs" in config.run_dir


def test_a_script_that_is_launched_again_does_not_start_anew(capsys):
    with pytest.raises(SystemExit):
        script(*SHORT, "+resume=auto")
    assert "named after the time" in capsys.readouterr().err
