import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from transformers import optimization

from tests.optim import formulas
from tests.optim.helpers import Net, assert_identical, loss_of, take_step, weights
from trainer import get_scheduler, initialize_optimizer, optimize_model
from trainer.errors import ConfigError
from trainer.haystack import WrappedDataParallel

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LR = 0.01


def initialize(model=None, **arguments):
    """For 25 updates."""
    defaults = {"n_batches": 5, "n_epochs": 5, "device": torch.device("cpu"), "learning_rate": LR}
    return initialize_optimizer(model or Net(), **{**defaults, **arguments})


def curve(scheduler, steps=25):
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def sgd():
    return torch.optim.SGD(Net().parameters(), lr=LR)


def test_the_signatures_are_haystacks():
    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)

    assert shape(initialize_optimizer) == (
        "model, n_batches, n_epochs, device, learning_rate, optimizer_opts=None, "
        "schedule_opts=None, distributed=False, grad_acc_steps=1, local_rank=-1, use_amp=None"
    )
    assert shape(optimize_model) == (
        "model, device, local_rank, optimizer=None, distributed=False, use_amp=None"
    )
    assert shape(get_scheduler) == "optimizer, opts"


def test_the_default_is_uncorrected_adamw_with_decay_everywhere_and_a_fractional_warm_up():
    model, optimizer, scheduler = initialize(Net().double())
    expected, states = weights(model), {name: {} for name in weights(model)}
    options = {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01, "correct_bias": False}
    for step in range(25):
        take_step(model, optimizer)
        scheduler.step()
        lr = LR * min(step / 2.5, (25 - step) / 22.5)
        for name, p in model.named_parameters():
            states[name]["t"] = step + 1
            expected[name] = formulas.bert_adamw(
                expected[name], p.grad, states[name], lr=lr, **options
            )
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=1e-10)


def test_sgd_without_momentum():
    opts = {
        "optimizer_opts": {"name": "SGD", "momentum": 0.0},
        "schedule_opts": {"name": "Constant"},
    }
    model, optimizer, _ = initialize(**opts)
    take_step(model, optimizer)
    torch.testing.assert_close(model.head.bias, Net().head.bias - LR * model.head.bias.grad)


def test_no_decay_tolerates_a_fragment_that_matches_nothing_and_skips_frozen_parameters():
    model = Net()
    model.embed.requires_grad_(False)
    opts = {"name": "AdamW", "weight_decay": 0.3, "no_decay": ["bias", "LayerNorm.weight"]}
    with pytest.warns(UserWarning, match="'LayerNorm.weight' in no_decay"):
        _, optimizer, _ = initialize(model, optimizer_opts=opts)
    decays = {name: g["weight_decay"] for g in optimizer.param_groups for name in g["param_names"]}
    assert decays == {n: 0 if "bias" in n else 0.3 for n in weights(model) if "embed" not in n}


@pytest.mark.parametrize(
    ("opts", "reference"),
    [
        (
            {"name": "LinearWarmup", "warmup_proportion": 0.3},
            lambda o: optimization.get_linear_schedule_with_warmup(o, 7, 25),
        ),
        (
            {"name": "LinearWarmup", "num_warmup_steps": 0.5, "num_training_steps": 12.5},
            lambda o: optimization.get_linear_schedule_with_warmup(o, 0.5, 12.5),
        ),
        (
            {"name": "CosineWarmup", "num_warmup_steps": 0.1 * 25, "num_training_steps": 25},
            lambda o: optimization.get_cosine_schedule_with_warmup(o, 2.5, 25),
        ),
        (
            {"name": "CyclicLR", "base_lr": 1e-5, "max_lr": 1e-4, "step_size_up": 100},
            lambda o: lr_scheduler.CyclicLR(o, 1e-5, 1e-4, 100),
        ),
        (
            {"name": "CyclicLR", "base_lr": 1e-5, "max_lr": 1e-4},
            lambda o: lr_scheduler.CyclicLR(o, 1e-5, 1e-4),
        ),
        ({"name": "OneCycleLR", "max_lr": 0.1}, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 25)),
        ({"name": "PolynomialLR"}, lambda o: lr_scheduler.PolynomialLR(o, 25)),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
def test_each_schedule_equals_the_librarys_own(opts, reference):
    assert curve(initialize(schedule_opts=opts)[2]) == curve(reference(sgd()))


def test_accumulation_only_sets_the_horizon():
    _, _, scheduler = initialize(n_batches=11, grad_acc_steps=2)
    assert curve(scheduler) == curve(initialize()[2])
    with pytest.warns(UserWarning, match="Lower grad_acc_steps"):
        initialize(n_batches=1, grad_acc_steps=2)


@pytest.mark.parametrize(
    ("opts", "surplus"),
    [
        ({"name": "StepLR", "step_size": 3}, {"gama": 0.5}),
        ({"name": "StepLR", "step_size": 3}, {"warmup_proportion": 0.2}),
        ({"name": "Constant"}, {"num_warmup_steps": 5}),
        ({"name": "LinearWarmup", "num_warmup_steps": 2}, {"warmup_proportion": 0.5}),
    ],
)
def test_a_surplus_scheduler_key_is_ignored_with_a_warning(opts, surplus):
    with pytest.warns(UserWarning, match=f"does not use '{next(iter(surplus))}'"):
        _, _, scheduler = initialize(schedule_opts=opts | surplus)
    assert curve(scheduler) == curve(initialize(schedule_opts=opts)[2])


def test_a_scheduler_is_rebuilt_from_its_opts_as_haystacks_checkpoints_do():
    _, optimizer, scheduler = initialize()
    curve(scheduler, 7)
    _, other, _ = initialize()
    rebuilt = get_scheduler(other, scheduler.opts)
    other.load_state_dict(optimizer.state_dict())
    rebuilt.load_state_dict(scheduler.state_dict())
    assert curve(rebuilt, 18) == curve(scheduler, 18)


def test_the_callers_dicts_are_not_modified():
    optimizer_opts = {"name": "AdamW", "lr": 5.0, "weight_decay": 0.1, "no_decay": ["bias"]}
    schedule_opts = {"name": "LinearWarmup", "warmup_proportion": 0.2}
    before = copy.deepcopy([optimizer_opts, schedule_opts])
    with pytest.warns(UserWarning, match="learning_rate replaces"):
        _, optimizer, _ = initialize(optimizer_opts=optimizer_opts, schedule_opts=schedule_opts)
    assert [optimizer_opts, schedule_opts] == before
    assert optimizer.defaults["lr"] == LR


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer_opts": {"name": "FusedLAMB", "bias_correction": True}}, "apex, which is not"),
        ({"optimizer_opts": {"name": "SGD", "momentun": 0.9}}, "Did you mean optim.momentum"),
        ({"schedule_opts": {"name": "LinearWarmUp"}}, "Did you mean LinearWarmup"),
        ({"schedule_opts": "LinearWarmup"}, "schedule_opts must be a mapping"),
        ({"use_amp": "01"}, "O0 or O1 or O2 or O3"),
        ({"grad_acc_steps": 0}, "at least 1"),
        ({"n_epochs": -1}, "n_epochs"),
        ({"distributed": True}, "init_process_group"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        initialize(**arguments)


def test_get_scheduler_alone_needs_the_horizon():
    with pytest.raises(ConfigError, match="num_training_steps"):
        get_scheduler(sgd(), {"name": "LinearWarmup", "warmup_proportion": 0.1})


@pytest.mark.parametrize(
    ("level", "computes_in", "stores_in", "scales"),
    [
        (None, torch.float32, torch.float32, False),
        (False, torch.float32, torch.float32, False),
        ("O0", torch.float32, torch.float32, False),
        ("O1", torch.float16, torch.float32, True),
        (True, torch.float16, torch.float32, True),
        ("O2", torch.float16, torch.float32, True),
        ("O3", torch.float16, torch.float16, False),
    ],
)
def test_one_loop_trains_at_every_amp_level(level, computes_in, stores_in, scales):
    torch.manual_seed(0)
    inputs, seen = torch.randn(16, 3), set()
    bare = nn.Sequential(nn.Linear(3, 1))
    bare[0].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    model, optimizer, scheduler = initialize(bare, use_amp=level, learning_rate=0.03)
    scaler, losses = optimizer.scaler, []
    for _ in range(25):
        outputs = model.forward(input=inputs)
        loss = (outputs - inputs[:, :1]).square().mean() / 10
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert (seen, bare[0].weight.dtype, scaler.is_enabled()) == ({computes_in}, stores_in, scales)
    assert outputs.dtype == torch.float32 and list(model.state_dict()) == ["0.weight", "0.bias"]
    assert losses[-1] < losses[0] / 5


def test_scaling_saves_a_gradient_that_fp16_would_lose_and_leaving_it_out_warns():
    model, optimizer, _ = initialize(use_amp="O1")
    (loss_of(model) * 1e-8).backward()
    assert not model.head.weight.grad.any()
    with pytest.warns(UserWarning, match="optimizer.scaler has not been used"):
        optimizer.step()
    optimizer.scaler.scale(loss_of(model) * 1e-8).backward()
    assert model.head.weight.grad.all()
    optimizer.scaler.step(optimizer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_amp_model_uses_its_own_weights(clone):
    model, optimizer = optimize_model(Net(), "cpu", -1, use_amp="O1")
    twin, expected = clone(model), loss_of(model)
    nn.init.zeros_(model.head.weight)
    assert optimizer is None and loss_of(twin) == expected != loss_of(Net())
    assert list(inspect.signature(twin.forward).parameters) == ["tokens"]
    assert loss_of(optimize_model(twin, "cpu", -1, use_amp="O0")[0]) == loss_of(Net())


def test_an_optimizers_state_follows_its_model():
    model = Net()
    optimizer = torch.optim.Adagrad(model.parameters())
    optimize_model(model, "cpu", -1, optimizer, use_amp="O3")
    assert optimizer.state[model.head.weight]["sum"].dtype == torch.float16


def test_attributes_stay_reachable_through_data_parallel():
    bare = Net()
    wrapped = copy.deepcopy(WrappedDataParallel(bare))
    assert wrapped.vocabulary == 7 and not hasattr(wrapped, "missing")
    assert_identical(wrapped.head.weight.cpu(), bare.head.weight.cpu())
    assert optimize_model(wrapped, "cpu", -1)[0] is wrapped.module
