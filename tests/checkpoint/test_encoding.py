import math
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.checkpoint import CheckpointStore
from trainer.errors import CheckpointError

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool,
          torch.uint8, torch.complex64]  # fmt: skip
SHAPES = st.lists(st.integers(0, 3), max_size=3)
KEYS = st.integers() | st.sampled_from(["$tensor", "a/b", "a", "b", "", "__metadata__", "é\ud800"])
KEYS |= st.tuples(st.integers(), st.booleans()) | st.none()


@st.composite
def tensors(draw):
    shape = draw(SHAPES)
    tensor = torch.arange(math.prod(shape)).reshape(shape).to(draw(st.sampled_from(DTYPES)))
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), tensors()),
    st.sampled_from(
        [torch.bfloat16, torch.device("cpu"), np.float32(1.5), np.bool_(True), range(3)]
    ),
    SHAPES.map(lambda shape: np.ones(shape, np.uint32)),
    SHAPES.map(torch.Size),
    st.sets(st.integers()),
    st.lists(st.integers()).map(Counter),
)
STATES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: deque(items, 9)),
        st.dictionaries(KEYS, inner),
        st.dictionaries(KEYS, inner).map(OrderedDict),
        st.dictionaries(KEYS, inner).map(lambda items: defaultdict(list, items)),
    ),
    max_leaves=10,
)


def assert_identical(first, second):
    assert type(first) is type(second)
    if isinstance(first, torch.Tensor | np.ndarray):
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        assert (first == second).all()
    elif isinstance(first, dict):
        assert getattr(first, "default_factory", None) is getattr(second, "default_factory", None)
        assert_identical(list(first.items()), list(second.items()))
    elif isinstance(first, list | tuple | deque):
        assert getattr(first, "maxlen", None) == getattr(second, "maxlen", None)
        for pair in zip(first, second, strict=True):
            assert_identical(*pair)
    else:
        assert repr(first) == repr(second) if isinstance(first, float) else first == second


def round_trip(folder, state):
    with CheckpointStore(folder) as store:
        store.save(1, {"part": state})
    return CheckpointStore(folder).load()["part"]


@settings(max_examples=200)
@given(STATES)
def test_any_state_comes_back_with_its_types(tmp_path_factory, state):
    assert_identical(round_trip(tmp_path_factory.mktemp("store"), state), state)


def test_tied_tensors_stay_tied_and_views_keep_their_values(tmp_path):
    weight = torch.arange(9.0).reshape(3, 3)
    state = {"a": weight, "b": weight, "turned": weight.T, "row": weight[0]}
    loaded = round_trip(tmp_path, state | {"sparse": weight.to_sparse()})
    assert loaded.pop("sparse").to_dense().equal(weight)
    assert_identical(loaded, state)
    assert loaded["a"] is loaded["b"]


def test_what_would_need_pickle_is_refused_by_its_place(tmp_path):
    with pytest.raises(CheckpointError, match=r"part\['hooks'\]\[0\] is a function"):
        round_trip(tmp_path, {"hooks": [lambda: None]})
