import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from tests.optim.helpers import Net, assert_identical, loss_of, through_checkpoint, weights
from trainer.errors import ConfigError
from trainer.optim import GradientMerge


def batch(index):
    return torch.tensor([index, 2 * index + 1]) % Net.vocabulary


def start(k_steps, scaled=False, **options):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=2)
    scheduler = ExponentialLR(optimizer, 0.5)
    return model, GradientMerge(optimizer, k_steps, scaler=scaler, scheduler=scheduler, **options)


def feed(model, merged, indices, factor=1.0):
    for index in indices:
        with merged.no_sync(model):
            loss = factor * loss_of(model, batch(index))
            (merged.scaler.scale(loss) if merged.scaler else loss).backward()
        merged.step()
        merged.zero_grad()


def plain_loop(windows, avg=True, clip_norm=None):
    """One backward pass over each window's rows together."""
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for window in windows:
        optimizer.zero_grad()
        loss = loss_of(model, torch.cat([batch(index) for index in window]))
        (loss if avg else loss * len(window)).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.param_groups[0]["lr"] /= 2
    return weights(model)


@given(
    st.integers(1, 4), st.integers(0, 9), st.booleans(), st.booleans(), st.sampled_from([None, 0.1])
)
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
def test_it_equals_one_pass_over_each_window(k_steps, passes, avg, scaled, clip_norm):
    model, merged = start(k_steps, scaled, avg=avg, clip_norm=clip_norm)
    feed(model, merged, range(passes))
    assert merged.pending == passes % k_steps
    merged.flush()
    windows = [range(passes)[first : first + k_steps] for first in range(0, passes, k_steps)]
    torch.testing.assert_close(weights(model), plain_loop(windows, avg, clip_norm))


def test_k_can_change_within_a_window():
    model, merged = start(5)
    feed(model, merged, range(3))
    merged.k_steps = 2
    feed(model, merged, range(3, 6))
    torch.testing.assert_close(weights(model), plain_loop([range(4), range(4, 6)]))


def test_an_overflow_skips_its_whole_window_and_the_schedule_stands_still():
    model, merged = start(2, scaled=True)
    feed(model, merged, [0], factor=torch.inf)
    feed(model, merged, [1])
    assert (merged.scaler.get_scale(), merged.param_groups[0]["lr"]) == (2**15, 0.1)
    feed(model, merged, [2, 3])
    torch.testing.assert_close(weights(model), plain_loop([[2, 3]]))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("stop", [6, 7, 11])
def test_it_resumes_bit_for_bit_also_from_a_half_full_window(stop, scaled):
    model, merged = start(3, scaled)
    feed(model, merged, range(stop))
    resumed, fresh = start(1, scaled)
    resumed.load_state_dict(model.state_dict())
    fresh.load_state_dict(through_checkpoint(merged.state_dict()))
    for pair in ((model, merged), (resumed, fresh)):
        feed(*pair, range(stop, 11))
        pair[1].flush()
    assert_identical(weights(resumed), weights(model))
    assert fresh.state_dict()["scaler"] == merged.state_dict()["scaler"]


def test_scaled_gradients_are_not_loaded_without_their_scaler():
    model, merged = start(2, scaled=True)
    feed(model, merged, [0])
    with pytest.raises(ConfigError, match="loss scaling"):
        start(2)[1].load_state_dict(merged.state_dict())


def test_a_closure_counts_as_a_pass():
    model, merged = start(2)
    for index in range(2):
        assert merged.step(lambda i=index: loss_of(model, batch(i)).backward() or i) == index
    torch.testing.assert_close(weights(model), plain_loop([range(2)]))


def test_stepping_it_through_a_scaler_is_refused():
    (model, merged), scaler = start(2), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(ConfigError, match="pass scaler="):
        scaler.step(merged)


def test_bad_arguments_are_refused():
    optimizer = torch.optim.SGD(Net().parameters())
    for arguments, message in [
        *[({"k_steps": bad}, "positive integer") for bad in (0, -1, 1.5, True, "2")],
        ({"avg": "yes"}, "true or false"),
        ({"clip_norm": 0}, "above 0"),
        ({"scheduler": ReduceLROnPlateau(optimizer)}, "needs a metric"),
        ({"inner_optimizer": None}, "a torch optimizer"),
        ({"inner_optimizer": torch.optim.LBFGS(Net().parameters())}, "closure"),
    ]:
        with pytest.raises(ConfigError, match=message):
            GradientMerge(**{"inner_optimizer": optimizer, **arguments})


@pytest.mark.filterwarnings("error::UserWarning")
def test_clearing_a_half_full_window_gets_a_warning():
    model, merged = start(2)
    feed(model, merged, range(2))
    model.zero_grad()  # between updates it does no harm
    feed(model, merged, range(3))
    model.zero_grad()
    with pytest.warns(UserWarning, match="passes are lost"):
        feed(model, merged, range(1))
