import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.errors import ConfigError
from trainer.utils.validation import Count, Fraction, Positive, Proportion, check_arguments, coerce


@pytest.mark.parametrize(
    ("value", "kind", "result"),
    [
        (1e5, Count, 100_000),
        (np.int64(3), Count, 3),
        (1, float, 1.0),
        (np.float32(0.5), Proportion, 0.5),
        (2024, str, "2024"),
        (3, str | int, 3),
        ("3", int | str, "3"),
        (None, Count | None, None),
        ([0, 0.99], tuple[float, float], (0.0, 0.99)),
        ((1.0, 2), Sequence[int], [1, 2]),
        ("a b", Path, Path("a b")),
        ("max", Literal["min", "max"], "max"),
        ({"a": 1}, dict[str, Any], {"a": 1}),
    ],
)
def test_a_value_takes_the_expected_type(value, kind, result):
    assert repr(coerce(value, kind, "key")) == repr(result)


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        (0, Count, "a whole number of at least 1, not 0"),
        (1.5, int, "a whole number"),
        (True, int, "a whole number"),
        (math.inf, int, "a whole number"),
        (10**400, float, "a number"),
        (math.nan, float, "a number"),
        (math.inf, Positive, "above 0"),
        (1, Fraction, "below 1"),
        ("fast", float, "not 'fast'"),
        (1, bool, "true or false"),
        (None, float, "not null"),
        (-1, Count | None, "at least 1 or null"),
        ([0.9], tuple[float, float], "a list of 2"),
        ("abc", Sequence[str], "a list"),
        ([1], dict, "a mapping"),
        ("mxa", Literal["min", "max"], "Did you mean max"),
    ],
)
def test_a_wrong_value_is_described(value, kind, message):
    with pytest.raises(ConfigError, match=f"^key must be .*{message}"):
        coerce(value, kind, "key")


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)
KINDS = [
    Count,
    Proportion | None,
    str | list[str],
    tuple[float, float],
    Path,
    Literal["a"],
    bool,
    dict,
]


@given(plain_values, st.sampled_from(KINDS))
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
def test_any_value_is_refused_or_settles_at_once(value, kind):
    try:
        converted = coerce(value, kind, "key")
    except ConfigError:
        return
    assert repr(coerce(converted, kind, "key")) == repr(converted)


@dataclass
class Settings:
    width: Count
    lr: float = 0.1


def test_arguments_are_checked_against_the_signature():
    assert check_arguments(Settings, {"width": 8.0}, "task") == {"width": 8}
    with pytest.raises(ConfigError, match=r"task\.widht\. Did you mean task\.width\?"):
        check_arguments(Settings, {"widht": 8}, "task")
    with pytest.raises(ConfigError, match=r"Did you mean task\.lr"):
        check_arguments(Settings, {"learning_rate": 1}, "task")
    with pytest.raises(ConfigError, match=r"needs width\. Add task\.width="):
        check_arguments(Settings, {}, "task")
    assert check_arguments(Settings, {}, "task", complete=False) == {}


def test_without_an_annotation_the_default_shows_the_type():
    def make(params, lr=0.1, betas=(0.9, 0.99), name=None, **others):
        pass

    given = {"lr": 1, "betas": [0, 0.5], "name": 3, "more": "x"}
    checked = check_arguments(make, given, "optim", skip=1)
    assert repr(checked) == repr({"lr": 1.0, "betas": (0.0, 0.5), "name": 3, "more": "x"})
    with pytest.raises(ConfigError, match=r"optim\.lr must be a number"):
        check_arguments(make, {"lr": "high"}, "optim", skip=1)


def test_one_unresolvable_annotation_leaves_the_others_checked():
    def make(model: "OnlyForTypeCheckers" = None, steps: "Count" = 1):  # noqa: F821
        pass

    assert check_arguments(make, {"model": "x"}, "task") == {"model": "x"}
    with pytest.raises(ConfigError, match="at least 1"):
        check_arguments(make, {"steps": 0}, "task")


def test_a_target_node_is_left_for_hydra():
    node = {"_target_": "math.floor"}
    assert check_arguments(Settings, {"width": node}, "task") == {"width": node}
