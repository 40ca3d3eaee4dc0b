import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.optim.helpers import Block, Net
from trainer.errors import ConfigError
from trainer.optim import build_optimizer
from trainer.utils.blocks import block_stacks, repeated_blocks


def setting(key, model=None, **opts):
    """Each parameter's value of a setting, by the parameter's name."""
    optimizer = build_optimizer(model or Net(), {"name": "AdamW", "lr": 1.0, **opts})
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def without_decay(**opts):
    return {name for name, decay in setting("weight_decay", **opts).items() if not decay}


def test_by_default_biases_and_norms_do_not_decay():
    names = dict(Net().named_parameters())
    assert without_decay() == {name for name in names if "bias" in name or "norm" in name}


def test_no_decay_replaces_the_default():
    assert without_decay(no_decay="embed") == {"embed.weight"}
    assert without_decay(no_decay=[]) == set()


def test_each_optimizer_keeps_its_own_default_decay():
    assert set(setting("weight_decay", name="SGD").values()) == {0}
    assert set(setting("weight_decay", name="AdamW").values()) == {0, 0.01}


def test_frozen_parameters_are_left_out():
    model = Net()
    model.head.bias.requires_grad_(False)
    trained = setting("lr", model, freeze=["embed", "blocks"])
    assert list(trained) == [n for n, p in model.named_parameters() if p.requires_grad]
    assert list(trained) == ["head.weight"]


def test_layer_decay_counts_down_from_the_head():
    rates = setting("lr", layer_decay=0.5)
    layers = ["head.bias", "blocks.1.mix.bias", "blocks.0.norm.weight", "embed.weight"]
    assert [rates[name] for name in layers] == [1, 0.5, 0.25, 0.125]


def test_the_first_matching_group_wins_over_later_ones_and_the_other_rules():
    groups = [{"match": "0.mix", "lr": 3, "weight_decay": 0.5}, {"match": "mix", "lr": 2}]
    rates = setting("lr", groups=groups, layer_decay=0.5)
    assert (rates["blocks.0.mix.bias"], rates["blocks.1.mix.bias"]) == (3, 2)
    decays = setting("weight_decay", groups=groups)
    assert (decays["blocks.0.mix.bias"], decays["blocks.1.mix.bias"]) == (0.5, 0)


def test_a_tied_parameter_answers_to_either_name():
    rates = setting("lr", Net(tied=True), groups=[{"match": "head.weight", "lr": 2}])
    assert rates["embed.weight"] == 2 and "head.weight" not in rates


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        ({"no_decay": ["bias", "nrom"]}, "'nrom' in optim.no_decay matches no .* mean norm"),
        ({"freeze": "encoder"}, "'encoder' in optim.freeze matches no"),
        ({"groups": [{"match": "blocks.*"}]}, "plain part of a name"),
        ({"groups": [{"match": "blocks"}, {"match": "mix"}]}, "earlier group"),
        ({"groups": [{"match": "head"}], "freeze": "head"}, "frozen"),
        ({"freeze": "."}, "no trainable parameter"),
        ({"layer_decay": 0.5, "model": nn.Linear(2, 2)}, "repeated blocks"),
    ],
)
def test_a_rule_that_cannot_take_effect_is_an_error(opts, message):
    with pytest.raises(ConfigError, match=message):
        setting("lr", **opts)


fragments = st.lists(st.sampled_from(["bias", "norm", "blocks.0", "head", "embed"]), max_size=2)


@given(
    name=st.sampled_from(["AdamW", "SGD", "Muon"]),
    tied=st.booleans(),
    freeze=fragments,
    no_decay=st.none() | fragments,
    layer_decay=st.sampled_from([None, 0.5, 1]),
    matches=st.lists(st.sampled_from(["1.mix", "0.norm", "weight"]), unique=True),
)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
def test_each_trainable_parameter_is_in_exactly_one_group(name, tied, matches, **rules):
    model, groups = Net(tied=tied), [{"match": match, "lr": 0.5} for match in matches]
    try:
        optimizer = build_optimizer(model, {"name": name, "groups": groups, **rules})
    except ConfigError as error:
        assert "frozen or in an earlier group" in str(error)
        return
    placed = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(placed) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    names = [group["name"] for group in optimizer.param_groups]
    assert len(set(names)) == len(names)


def test_blocks_are_the_outermost_lists_of_like_modules():
    seq2seq = nn.ModuleDict({"encoder": Net(), "decoder": Net()})
    assert [list(stack) for stack in block_stacks(seq2seq)] == [
        ["encoder.blocks.0", "encoder.blocks.1"],
        ["decoder.blocks.0", "decoder.blocks.1"],
    ]
    assert list(repeated_blocks(nn.ModuleList([Net()]))) == ["0"]
    assert list(repeated_blocks(nn.Sequential(Block(2), nn.ReLU(), Block(2)))) == ["0", "2"]
    assert repeated_blocks(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))) == {}
