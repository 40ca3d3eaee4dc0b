import copy
import logging

import pytest
import torch
from torch import nn

from tests.optim.helpers import (
    Net,
    assert_identical,
    loss_of,
    take_step,
    through_checkpoint,
    weights,
)
from trainer.errors import ConfigError
from trainer.optim import BertAdamW, build_optimizer
from trainer.optim.build import OptimizerRecipe
from trainer.optim.state import NamedOptimizerState
from trainer.registry import OPTIMIZERS
from trainer.schedulers import build_scheduler

EVERY_NAME = [f"{entry.source}:{entry.name}" for entry in OPTIMIZERS.entries()]


def start(name, dtype=torch.float32, **opts):
    model = Net(sparse=name == "torch:SparseAdam").to(dtype)
    extra = {"max_iter": 2, "line_search_fn": "strong_wolfe"} if name == "torch:LBFGS" else {}
    return model, build_optimizer(model, {"name": name, "lr": 0.02, **extra, **opts})


@pytest.mark.parametrize("name", EVERY_NAME)
def test_every_optimizer_trains_every_parameter_and_follows_a_warm_up(name):
    model, optimizer = start(name)
    scheduler = build_scheduler(optimizer, {"name": "LinearWarmup", "num_warmup_steps": 2}, 8)
    before, first_loss = weights(model), loss_of(model).item()
    for step in range(8):
        take_step(model, optimizer)
        scheduler.step()
        if step == 0:  # at a rate of 0
            assert_identical(weights(model), before)
    assert loss_of(model).item() < first_loss
    assert not any(torch.equal(value, before[key]) for key, value in weights(model).items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EVERY_NAME)
def test_every_optimizer_resumes_bit_for_bit(name, dtype):
    model, optimizer = start(name, dtype)
    for _ in range(2):
        take_step(model, optimizer)
    resumed, fresh = start(name, dtype)
    resumed.load_state_dict(model.state_dict())
    saved = through_checkpoint(NamedOptimizerState(model, optimizer).state_dict())
    NamedOptimizerState(resumed, fresh).load_state_dict(saved)
    for _ in range(2):
        take_step(model, optimizer)
        take_step(resumed, fresh)
    assert_identical(weights(resumed), weights(model))


def test_state_follows_names_into_other_groups_and_new_settings_stay():
    model, old = start("AdamW")
    take_step(model, old)
    saved = through_checkpoint(NamedOptimizerState(model, old).state_dict())
    opts = {"name": "AdamW", "lr": 0.5, "weight_decay": 0.3, "groups": [{"match": "blocks.1"}]}
    new = build_optimizer(model, opts)
    NamedOptimizerState(model, new).load_state_dict(saved, same_settings=False)
    assert (new.param_groups[0]["lr"], new.param_groups[0]["weight_decay"]) == (0.5, 0.3)
    for parameter in model.parameters():
        assert_identical(new.state[parameter], old.state[parameter])


def test_the_result_equals_torchs_own_adamw():
    model, optimizer = start("AdamW", weight_decay=0.1)
    plain = Net()
    matrices, vectors = ([p for p in plain.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)
    for _ in range(3):
        take_step(model, optimizer)
        take_step(plain, reference)
    torch.testing.assert_close(weights(model), weights(plain))


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        ({"name": None}, "needs a name"),
        ({"name": "SGD", "momentun": 0.9}, "Did you mean optim.momentum"),
        ({"no_decy": ["bias"]}, "Did you mean optim.no_decay"),
        ({"lr": -1}, "optim.lr must be a number of at least 0"),
        ({"lr": "fast"}, "optim.lr must be a number"),
        ({"lr": None}, "optim.lr must be a number"),
        ({"betas": [0.9, 1.5]}, "AdamW refuses"),
        ({"differentiable": True}, "AdamW refuses"),
        ({"name": "transformers:Adafactor", "weight_decay": -1}, "at least 0"),
        ({"name": "Adafactor", "relative_step": False}, "transformers:Adafactor"),
        ({"name": "SGD", "fused": True}, "Fused SGD"),
        ({"name": "SGD", "groups": [{"match": "head", "fused": True}]}, "Fused SGD"),
        ({"name": "SGD", "groups": [{"match": "head", "momentun": 1}]}, "Did you mean"),
        ({"groups": [{"match": "head", "lr": -1}]}, r"groups\[0\].lr must be"),
        ({"groups": [{"match": "head", "eps": -1}]}, r"settings of optim.groups\[0\]"),
        ({"groups": [{"lr": 1}]}, "needs a match"),
        ({"groups": [{"match": "a"}, {"match": "a"}]}, "same name"),
        ({"layer_decay": 1.5}, "up to 1"),
        ({"freeze": [""]}, "optim.freeze must be"),
        ({"name": "LBFGS", "layer_decay": 0.5}, "one vector"),
        ({"name": "LBFGS", "line_search_fn": "wolfe"}, "strong_wolfe"),
        ({"name": "Rprop", "no_decay": ["bias"]}, "no weight decay"),
        ({"name": "Muon", "rest": {"momentum": 0.9}}, "optim.rest.momentum"),
        ({"name": "torch.nn.Linear"}, "must name a torch.optim.Optimizer"),
        ({"name": "builtins.sorted"}, "must name a torch.optim.Optimizer"),
    ],
)
def test_bad_options_are_refused_before_there_is_a_model(opts, message):
    with pytest.raises(ConfigError, match=message):
        OptimizerRecipe.read({"name": "AdamW", **opts})


def test_options_are_not_modified():
    opts = {"name": "Muon", "rest": {"betas": [0, 0.9]}, "groups": [{"match": "head", "lr": 1}]}
    before = copy.deepcopy(opts)
    build_optimizer(Net(), opts)
    assert repr(opts) == repr(before)


def test_betas_may_mix_whole_numbers_and_fractions():
    assert repr(start("Adam", betas=[0, 0.99])[1].defaults["betas"]) == "(0.0, 0.99)"


def test_adamw_with_correct_bias_is_the_class_that_has_it(caplog):
    with caplog.at_level(logging.INFO, "trainer"):
        _, optimizer = start("AdamW", correct_bias=False)
    assert type(optimizer) is BertAdamW and optimizer.defaults["correct_bias"] is False
    assert "BertAdamW" in caplog.text


def test_the_runs_seed_reaches_an_optimizer_that_takes_one():
    assert OptimizerRecipe.read({"name": "ChildTuningAdamW"}, seed=7).value_of("seed") == 7
    assert OptimizerRecipe.read({"name": "ChildTuningAdamW", "seed": 1}, 7).value_of("seed") == 1
    assert "seed" not in OptimizerRecipe.read({"name": "SGD"}, seed=7).arguments


@pytest.mark.parametrize(
    ("name", "opts", "fused"),
    [
        ("AdamW", {}, True),
        ("Adam", {}, True),
        ("Adagrad", {}, True),
        ("SGD", {}, False),
        ("AdamW", {"foreach": True}, False),
        ("AdamW", {"fused": False}, False),
    ],
)
def test_kernels_are_fused_where_safe_and_not_declined(name, opts, fused):
    assert bool(start(name, **opts)[1].defaults["fused"]) == fused


def test_fused_adagrad_is_refused_under_fsdp():
    with pytest.raises(ConfigError, match=r"Remove optim\.fused"):
        OptimizerRecipe.read({"name": "Adagrad", "fused": True}).check_shardable()


def test_parameters_in_an_unusual_layout_are_not_fused():
    model = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    assert not build_optimizer(model, {"name": "AdamW"}).defaults["fused"]


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Muon", "Rprop"])
def test_an_overflow_under_a_scaler_changes_no_weight(name):
    model, optimizer = start(name)
    before, scaler = weights(model), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model) * torch.inf).backward()
    scaler.step(optimizer)
    assert_identical(weights(model), before)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", EVERY_NAME)
def test_a_sparse_embedding_trains_or_is_refused(name):
    model = Net(sparse=True)
    opts = {"name": name, "lr": 0.1, **({"max_iter": 2} if "LBFGS" in name else {})}
    if name.partition(":")[2] in ("SGD", "Adagrad", "SparseAdam", "LBFGS", "AdagradWithGradClip"):
        take_step(model, build_optimizer(model, opts))
        assert not torch.equal(model.embed.weight, Net().embed.weight)
    else:
        with pytest.raises(ConfigError, match="sparse gradients"):
            build_optimizer(model, opts)


def members(optimizer):
    return {name for group in optimizer.param_groups for name in group["param_names"]}


def test_muon_gets_the_hidden_matrices_and_adamw_the_rest():
    model, optimizer = start("Muon", rest={"betas": [0.8, 0.9]})
    muon, adamw = optimizer.parts
    assert members(muon) == {"blocks.0.mix.weight", "blocks.1.mix.weight"}
    assert members(adamw) == weights(model).keys() - members(muon)
    assert (type(adamw), adamw.defaults["betas"]) == (torch.optim.AdamW, (0.8, 0.9))

    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    take_step(model, optimizer)
    take_step(twin, twins_optimizer)
    assert_identical(weights(twin), weights(model))
    with pytest.raises(ConfigError, match="new group"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def test_the_rest_decays_by_layer_from_its_own_rate():
    _, optimizer = start("Muon", layer_decay=0.5, rest={"lr": 8.0})
    rates = {name: g["lr"] for g in optimizer.param_groups for name in g["param_names"]}
    assert (rates["head.weight"], rates["embed.weight"]) == (8.0, 1.0)
    assert rates["blocks.1.mix.weight"] == 0.01


def test_sparse_adam_leaves_the_weight_decay_to_the_rest():
    _, optimizer = start("torch:SparseAdam", no_decay="bias", rest={"weight_decay": 0.1})
    assert [group.get("weight_decay") for group in optimizer.param_groups] == [None, 0.1, 0.0]


@pytest.mark.parametrize(
    ("model", "opts", "message"),
    [
        (nn.Linear(2, 2), {"name": "Muon"}, "Muon needs matrices"),
        (Net(), {"name": "SparseAdam"}, "sparse=True"),
        (Net(), {"name": "Muon", "groups": [{"match": "head", "momentum": 0.5}]}, "no effect"),
    ],
)
def test_an_optimizer_that_does_not_suit_the_model_is_refused(model, opts, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(model, opts)


def test_rprop_scales_its_step_by_the_schedule():
    moves = []
    for factor in (1.0, 0.25):
        model, optimizer = start("Rprop")
        optimizer.param_groups[0]["lr"] *= factor
        take_step(model, optimizer)
        moves.append(model.head.bias - Net().head.bias)
        assert optimizer.param_groups[0]["lr"] == 0.02 * factor
    torch.testing.assert_close(moves[1], moves[0] / 4)
