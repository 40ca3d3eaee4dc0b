"""What every local optimizer promises."""

import copy
import doctest
import importlib
import io
import pkgutil
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainer.optim
from tests.optim import formulas
from tests.optim.helpers import assert_identical, through_checkpoint
from trainer.errors import ConfigError
from trainer.optim import AdagradWithGradClip, BertAdamW, ChildTuningAdamW, FusedRAdam, fused
from trainer.optim.bernoulli import thinned
from trainer.registry import OPTIMIZERS

SHAPES = [(4, 9), (37,), (), (2, 3, 4)]
F, D = "ChildTuning-F", "ChildTuning-D"


def fixed_mask(param):
    return (torch.arange(param.numel()) % 3 == 0).view(param.shape)


@dataclass
class Case:
    kind: type
    formula: object
    options: dict = field(default_factory=dict)

    def build(self, params, **options):
        optimizer = self.kind(params, **{"lr": 0.01, **self.options, **options})
        if self.options.get("mode") == D:
            optimizer.set_gradient_mask({p: fixed_mask(p) for p in params_of(optimizer)})
        return optimizer

    def masked(self, grad, position, step):
        if self.options.get("mode") == F:  # The draws themselves have tests of their own.
            share = self.options["reserve_p"]
            kept = thinned(torch.ones(grad.shape), share, f"0/{step}/{position}") != 0
            return grad * kept / share
        return grad * fixed_mask(grad) if self.options.get("mode") == D else grad


DECAY = {"weight_decay": 0.1}
CASES = {
    "radam": Case(FusedRAdam, formulas.radam, DECAY),
    "radam-decoupled": Case(FusedRAdam, formulas.radam, {**DECAY, "decoupled_weight_decay": True}),
    "bert": Case(BertAdamW, formulas.bert_adamw, DECAY),
    "bert-uncorrected": Case(BertAdamW, formulas.bert_adamw, {"correct_bias": False}),
    "child": Case(ChildTuningAdamW, formulas.bert_adamw),
    "child-f": Case(ChildTuningAdamW, formulas.bert_adamw, {**DECAY, "mode": F, "reserve_p": 0.3}),
    "child-d": Case(ChildTuningAdamW, formulas.bert_adamw, {**DECAY, "mode": D}),
    "adagrad": Case(AdagradWithGradClip, formulas.adagrad_clip, {**DECAY, "lr_decay": 0.1}),
    "adagrad-clip": Case(
        AdagradWithGradClip,
        formulas.adagrad_clip,
        {**DECAY, "grad_clip": 2.0, "initial_accumulator_value": 0.5},
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(params=["fused", "fallback"])
def route(request, monkeypatch):
    """The fallback is what a device without the kernels gets."""
    if request.param == "fallback":
        monkeypatch.setattr(fused, "_kernel_exists", lambda *_: False)


def random_like(shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def new_params(dtype=torch.float64):
    return [random_like(shape, -i).to(dtype).requires_grad_() for i, shape in enumerate(SHAPES, 1)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def dense_gradient(param, position, step):
    return random_like(param.shape, 100 * step + position).to(param.dtype)


def take_steps(optimizer, steps):
    for step in steps:
        for position, param in enumerate(params_of(optimizer)):
            param.grad = dense_gradient(param, position, step)
        optimizer.step()


def assert_follows_formula(case, optimizer, gradient=dense_gradient, tolerance=1e-10, rates=None):
    """Eight steps, which take RAdam through both of its branches."""
    members = [(param, group) for group in optimizer.param_groups for param in group["params"]]
    expected = [param.detach().double().clone() for param, _ in members]
    states = [{"t": 0} for _ in members]
    for step in range(8):
        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        grads = [gradient(param, i, step) for i, (param, _) in enumerate(members)]
        for i, ((param, group), grad) in enumerate(zip(members, grads, strict=True)):
            param.grad = grad
            if grad is not None:
                states[i]["t"] += 1
                masked = case.masked(grad.to_dense().double(), i, states[i]["t"])
                expected[i] = case.formula(expected[i], masked, states[i], **group)
        untouched = copy.deepcopy(grads)
        optimizer.step()
        assert_identical(grads, untouched)
        actual = [param.detach().double() for param, _ in members]
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_every_local_optimizer_is_covered():
    local = {entry.target for entry in OPTIMIZERS.entries() if entry.source == "local"}
    assert local == {case.kind for case in CASES.values()}


def test_it_matches_the_formula_while_the_rate_changes(case, route):
    rates = [0.0, 0.01, 0.1, 0.0, 10.0, 0.05, 0.02, 0.0]  # at 10, lr·weight_decay is exactly 1
    assert_follows_formula(case, case.build(new_params()), rates=rates)


@given(
    case=st.sampled_from([case for case in CASES.values() if case.kind is not AdagradWithGradClip]),
    lr=st.floats(0, 0.5),
    betas=st.tuples(st.floats(0, 0.99), st.floats(0, 0.9999)),
    eps=st.floats(1e-12, 1),
    weight_decay=st.floats(0, 1),
)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
def test_it_matches_the_formula_for_any_settings(case, **options):
    assert_follows_formula(case, case.build(new_params(), **options))


def test_it_takes_the_fused_kernel(case, monkeypatch):
    monkeypatch.setattr(fused, "_full_precision", None)  # which only the fallback calls
    assert_follows_formula(case, case.build(new_params(torch.float32)), tolerance=1e-5)


def test_groups_have_their_own_settings(case):
    first, second, *others = new_params()
    groups = [{"params": [first]}, {"params": [second], "lr": 0.2, "weight_decay": 0.0}]
    optimizer = case.build([*groups, {"params": others, "weight_decay": 0.3}])
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.2, 0.01]
    assert_follows_formula(case, optimizer)


def test_a_parameter_without_a_gradient_stands_still_and_keeps_its_own_count(case):
    def sometimes(param, position, step):
        missing = position == 0 or (position == 1 and step % 3 == 0)
        return None if missing else dense_gradient(param, position, step)

    assert_follows_formula(case, case.build(new_params()), sometimes)


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t().contiguous().t(),
    "gaps": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
}


@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_param", LAYOUTS)
def test_any_memory_layout_gives_the_same_result(case, of_param, of_gradient):
    param = LAYOUTS[of_param](random_like((4, 9), 0)).detach().requires_grad_()
    optimizer = case.build([param])
    assert_follows_formula(case, optimizer, lambda *at: LAYOUTS[of_gradient](dense_gradient(*at)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_follows_the_formula_up_to_its_rounding(case, route, dtype):
    params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in SHAPES]
    optimizer = case.build(params, lr=0.02)
    assert_follows_formula(case, optimizer, tolerance=2 * torch.finfo(dtype).eps)
    assert params[0].abs().max() > 2 * torch.finfo(dtype).eps  # so standing still would fail


def through_torch_save(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("carry", [lambda state: state, through_torch_save, through_checkpoint])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_bit_for_bit(case, dtype, carry):
    params = new_params(dtype)
    params[0] = LAYOUTS["transposed"](params[0].detach()).requires_grad_()
    original = case.build(params)
    take_steps(original, range(3))
    # Built bare, so that D's mask has to come from the state.
    resumed = case.kind(copy.deepcopy(params), **case.options)
    resumed.load_state_dict(carry(original.state_dict()))
    for optimizer in (original, resumed):
        take_steps(optimizer, range(3, 8))
    assert_identical(params_of(resumed), params)


def test_a_deep_copy_goes_on_alone(case):
    original = case.build(new_params())
    take_steps(original, range(3))
    twin = copy.deepcopy(original)
    for optimizer in (original, twin):
        take_steps(optimizer, range(3, 8))
    assert_identical(params_of(twin), params_of(original))


def test_state_of_another_shape_is_refused(case):
    original = case.build([torch.zeros(1, requires_grad=True)])
    take_steps(original, [0])
    with pytest.raises(ConfigError, match="shape"):
        case.build([torch.zeros(5, requires_grad=True)]).load_state_dict(original.state_dict())


def squares(optimizer):
    optimizer.zero_grad()
    return sum(param.square().sum() for param in params_of(optimizer))


def test_a_closure_runs_with_gradients_and_its_loss_is_returned(case):
    with_closure, plain = case.build(new_params()), case.build(new_params())

    def closure():
        (loss := squares(with_closure)).backward()
        return loss

    (expected := squares(plain)).backward()
    plain.step()
    assert with_closure.step(closure) == expected
    assert_identical(params_of(with_closure), params_of(plain))


def test_a_scaler_changes_nothing_and_an_overflow_is_skipped(case):
    scaled, plain = (case.build(new_params(torch.float32)) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu")
    for overflows in (True, False, True, False):
        scaler.scale(squares(scaled) * (torch.inf if overflows else 1)).backward()
        scaler.step(scaled)
        scaler.update()
        if not overflows:
            squares(plain).backward()
            plain.step()
    assert_identical(params_of(scaled), params_of(plain))


def test_sparse_gradients_work_or_are_refused_before_any_change(case):
    def sparse(param, position, step):
        dense = dense_gradient(param, position, step)
        return dense.relu().to_sparse() if position == 3 else dense

    optimizer = case.build(new_params())
    if case.kind is AdagradWithGradClip:
        assert_follows_formula(case, optimizer, sparse)
        return
    with pytest.raises(ConfigError, match="sparse gradients"):
        assert_follows_formula(case, optimizer, sparse)
    assert_identical(params_of(optimizer), new_params())


def test_a_bad_value_of_any_setting_is_refused_also_in_a_group(case):
    for name, default in case.build(new_params()).defaults.items():
        bad_values = [[], float("nan"), "many" if name != "fisher_match" else ""]
        bad_values += [(0.9, 1.0), (-0.1, 0.9), (0.9,)] if name == "betas" else []
        bad_values += [-1.0, True] if isinstance(default, float) else []
        for bad in bad_values:
            with pytest.raises(ValueError, match=name):
                case.build(new_params(), **{name: bad})
            with pytest.raises(ValueError, match=name):
                case.build([{"params": new_params(), name: bad}])


def test_a_misspelt_setting_in_a_group_is_refused(case):
    with pytest.raises(ConfigError, match="Did you mean weight_decay"):
        case.build([{"params": new_params(), "weight_deacy": 0.1}])


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("beta2", [0.9, 0.999, 0.9999])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_radam_equals_torchs(dtype, beta2, decoupled):
    options = {"lr": 0.1, "betas": (0.9, beta2), "eps": 1e-6, "decoupled_weight_decay": decoupled}
    ours, torchs = (
        k(new_params(dtype), **options, **DECAY) for k in (FusedRAdam, torch.optim.RAdam)
    )
    take_steps(ours, range(20))
    take_steps(torchs, range(20))
    torch.testing.assert_close(params_of(ours), params_of(torchs), rtol=0, atol=1e-12)


def test_adagrad_without_a_limit_equals_torchs():
    options = {"lr_decay": 0.1, "initial_accumulator_value": 0.2, **DECAY}
    ours, torchs = (k(new_params(), **options) for k in (AdagradWithGradClip, torch.optim.Adagrad))
    take_steps(ours, range(5))
    take_steps(torchs, range(5))
    torch.testing.assert_close(params_of(ours), params_of(torchs), rtol=0, atol=1e-12)


def test_every_public_name_has_an_example_and_every_example_runs():
    modules = pkgutil.iter_modules(trainer.optim.__path__, "trainer.optim.")
    names = [module.name for module in modules] + ["trainer.schedulers.build", "trainer.haystack"]
    assert not sum(doctest.testmod(importlib.import_module(name)).failed for name in names)
    assert all(">>>" in getattr(trainer.optim, name).__doc__ for name in trainer.optim.__all__)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.optim.AdamW, BertAdamW),
        (BertAdamW, ChildTuningAdamW),
        (torch.optim.RAdam, FusedRAdam),
        (torch.optim.Adagrad, AdagradWithGradClip),
    ],
)
def test_it_carries_on_from_the_state_of_its_relative(theirs, ours):
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.tensor([1.0, -2.0, 3.0])
    before = theirs([param], lr=0.1, weight_decay=0)
    before.step()
    twin = param.detach().clone().requires_grad_()
    after = ours([twin])
    after.load_state_dict(before.state_dict())
    param.grad, twin.grad = torch.ones(3), torch.ones(3)
    before.step()
    after.step()
    torch.testing.assert_close(twin, param)
