"""Using a run's weights while it trains, or after some of its files were damaged."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import toys
from tests.release.answers import evaluation, printed
from trainer.checkpoint import CheckpointStore, load_weights
from trainer.checkpoint.locate import find_weights
from trainer.errors import DamagedCheckpoint

WORDS = [*toys.QUICK, "train.steps=6", "checkpoint.every=1"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_an_opened_checkpoint_outlives_its_folder(tmp_path):
    with CheckpointStore(tmp_path / "saves") as store:
        store.save(1, {"model": {"weight": torch.arange(5)}})
    checkpoint = find_weights(tmp_path / "saves", None)
    shutil.rmtree(tmp_path / "saves")
    assert checkpoint.read("model")["weight"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("which", ["last", "best"])
def test_weights_can_be_read_throughout_rotation(tmp_path, caplog, which):
    def save(steps):
        with CheckpointStore(tmp_path, keep=1) as store:
            for step in steps:
                weights = {"weight": torch.full((50_000,), step)}
                store.save(step, {"model": weights}, best_step=step - step % 3)

    save([3])
    seen = []
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save, range(4, 150))
        while not saving.done():
            seen.append(int(load_weights(tmp_path, which)["weight"].unique()))
        saving.result()
    assert seen == sorted(seen)
    assert len(set(seen)) > 1
    assert which == "last" or all(step % 3 == 0 for step in seen)
    assert not caplog.records


def test_a_damaged_optimizer_file_leaves_the_weights_usable(tmp_path):
    run = tmp_path / "run"
    toys.train(run, *WORDS)
    before, last = evaluation(run), run / "checkpoints/step-00000006"
    flip_a_bit(last / "optimizer.safetensors")
    (last / "optimizer.json").unlink()
    assert evaluation(run) == evaluation(last) == before
    printed("export", run, tmp_path / "out")
    toys.train(tmp_path / "next", *WORDS, f"init_from={run}")
    with pytest.raises(DamagedCheckpoint, match=r"optimizer\.json is missing"):
        find_weights(last, None).read("optimizer")
    flip_a_bit(last / "model.safetensors")
    with pytest.raises(DamagedCheckpoint, match=r"model\.safetensors does not match"):
        load_weights(run, 6)


@pytest.mark.parametrize("fate", ["damaged: model.safetensors", "gone"])
def test_a_resume_mentions_a_damaged_best_checkpoint(tmp_path, fate):
    run = tmp_path / "run"
    toys.train(run, *WORDS, "eval.every=3", "train.stop_after=5")
    best = run / "checkpoints/step-00000003"
    if fate == "gone":
        shutil.rmtree(best)
    else:
        flip_a_bit(best / "model.safetensors")
    toys.resume(run)
    assert f"The best checkpoint so far, step 3, is {fate}" in (run / "train.log").read_text()
