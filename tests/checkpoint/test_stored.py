"""Reading any part of a tensor from any division into shards, against safetensors' own writer."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from trainer.checkpoint import CheckpointStore, load_weights, stored
from trainer.checkpoint.locate import find_weights
from trainer.checkpoint.stored import StoredTensor, TensorFile
from trainer.errors import DamagedCheckpoint


@settings(max_examples=60)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.data())
def test_any_region_is_read_from_any_shards(tmp_path_factory, shape, data):
    whole, folder = torch.randn(shape), tmp_path_factory.mktemp("shards")
    dim = data.draw(st.integers(0, len(shape) - 1))
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[dim]), max_size=3)))
    pieces = []
    for rank, (start, shard) in enumerate(
        zip([0, *cuts], whole.tensor_split(cuts, dim), strict=True)
    ):
        offsets = {"w": [start if each == dim else 0 for each in range(len(shape))]}
        tensors = {"before": torch.ones(3), "w": shard.contiguous()}
        save_file(tensors, folder / str(rank), {"offsets": json.dumps(offsets)})
        file = TensorFile(folder / str(rank))
        pieces.append(file.piece("w", file.shard_offsets["w"]))
    sides = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in shape]
    expected = whole[tuple(slice(*side) for side in sides)]
    target = torch.full_like(expected, torch.nan)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "BYTES_PER_READ", data.draw(st.integers(1, 200)))
        StoredTensor(whole.shape, whole.dtype, pieces).copy_into(target, [a for a, _ in sides])
    assert target.equal(expected)


def test_every_type_that_can_be_saved_comes_back(tmp_path):
    raw = torch.arange(48, dtype=torch.uint8).view(3, 16) % 2
    state = {name: raw.clone().view(getattr(torch, name)) for name in stored._DTYPES.values()}
    with CheckpointStore(tmp_path) as store:
        store.save(1, {"model": state})
    for name, tensor in load_weights(tmp_path).items():
        assert tensor.dtype == state[name].dtype
        assert tensor.view(torch.uint8).equal(raw)


def test_a_file_that_shrinks_while_open_is_not_read_as_weights(tmp_path):
    with CheckpointStore(tmp_path) as store:
        store.save(1, {"model": {"weight": torch.ones(50_000)}})
    checkpoint = find_weights(tmp_path, None)
    weight = checkpoint.stored("model")["weight"]
    with (checkpoint.path / "model.safetensors").open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(DamagedCheckpoint, match="cut short"):
        weight.read()
