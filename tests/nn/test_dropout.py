import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foldspeed.nn import Linear
from foldspeed.nn.dropout import dropout_scale, seeds


@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32 - 2), rate=st.floats(0.05, 0.9))
def test_the_rate_is_kept_and_draws_are_independent(seed, rate):
    given_seeds = [torch.tensor(seed), torch.tensor(seed + 1), *seeds(torch.tensor(seed), 2, True, torch.device("cpu"))]
    scales = torch.stack([dropout_scale(each, rate, 200, 200) for each in given_seeds])
    assert scales.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert ((scales == 0).float().mean((1, 2)) - rate).abs().max() < 0.0125  # Five standard deviations.
    streams = torch.cat([scales, scales[:1].roll(1, 1), scales[:1].roll(1, 2)]).flatten(1)
    assert (torch.corrcoef(streams) - torch.eye(6)).abs().max() < 0.025
    assert torch.equal(scales[0], dropout_scale(given_seeds[0], rate, 200, 200))


@pytest.mark.parametrize("init", ["zeros", False])
def test_an_unknown_initial_value_is_refused(init):
    with pytest.raises(ValueError, match="init cannot be"):
        Linear(3, 3, init)


def test_nothing_is_drawn_out_of_training():
    state = torch.get_rng_state()
    assert dropout_scale(seeds(None, 1, False, torch.device("cpu"))[0], 0.5, 3) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("init", "variance"), [("lecun", 1 / 400), ("relu", 2 / 400), ("glorot", 2 / 1000), ("zero", 0)]
)
def test_initial_weights_have_the_papers_variance(init, variance):
    layer = Linear(400, 600, init)
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.02) and not layer.bias.any()
    assert layer.weight.abs().max() <= 2.28 * variance**0.5
