"""What a real TensorBoard server shows of a run that crashed and was resumed."""

import json
import re
import shutil
import subprocess
import sys
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.toys import records, resume, train, wait_until


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    words = ["log.to=[tensorboard]", "log.every=1", "train.steps=9", "checkpoint.every=2"]
    train(folder, *words, "eval.every=3", "train.stop_after=5")
    shutil.rmtree(folder / "checkpoints" / "step-00000005")
    resume(folder, "optim.lr=0.02", "train.stop_after=7")
    resume(folder)
    return folder


@pytest.fixture(scope="module")
def ask(run):
    words = ["--logdir", run, "--host", "127.0.0.1", "--port", "0", "--load_fast", "false"]
    command = [sys.executable, "-m", "tensorboard.main", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"TensorBoard \S+ at (http://\S+/)", line) for line in server.stderr)
            address = next(filter(None, found))[1]

            def ask(path, body=None, **query):
                data = body and json.dumps(body).encode()
                url = f"{address}data/plugin/{path}?{urlencode(query)}"
                request = Request(url, data, {"Content-Type": "text/plain"})
                with build_opener(ProxyHandler({})).open(request) as answer:
                    return json.load(answer)

            wait_until(lambda: "val/loss" in ask("scalars/tags").get("tensorboard", {}))
            wait_until(
                lambda: ask("scalars/scalars", run="tensorboard", tag="val/loss")[-1][1] == 9
            )
            yield ask
        finally:
            server.kill()


@pytest.mark.parametrize("tag", ["train/loss", "lr", "val/loss"])
def test_each_step_shows_once_with_its_value(run, ask, tag):
    points = ask("scalars/scalars", run="tensorboard", tag=tag)
    assert [step for _, step, _ in points] == list(records(run, tag))
    assert [value for *_, value in points] == pytest.approx(list(records(run, tag).values()))


def test_the_hyperparameters_and_the_config_are_those_in_force(ask):
    query = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9, "includeMetrics": True}
    (group,) = ask("hparams/session_groups", query)["sessionGroups"]
    assert group["hparams"]["optim.lr"] == 0.02
    assert "val/loss" in [each["name"]["tag"] for each in group["metricValues"]]
    (config,) = ask("text/text", run="tensorboard", tag="config")
    assert "lr: 0.02" in config["text"]
