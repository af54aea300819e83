"""One training step on `native` and on `reference`: real features, templates, dropout, the whole loss and Adam."""

import pytest
import torch

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.ops.comparison import relative_errors
from tests.support.errors import assert_within
from tests.support.models import ALIGNMENTS, STRUCTURES, gradients, small_config, with_features

FULL = with_features("initial_training", crop=16, clusters=6, extra_rows=6)
each_config = pytest.mark.parametrize(
    "config", [small_config(), pytest.param(FULL, marks=pytest.mark.slow)], ids=["small", "full"]
)


def step(config, backend, dtype, randomised):
    torch.manual_seed(0)
    model = fs.accelerate(fs.AlphaFold(config), backend).train()
    model = (randomise(model, step=0.25) if randomised else model).to(dtype)
    # Two templates, since attention over one has no gradient.
    trypsin, templates = STRUCTURES / "1A0J_A.pdb.gz", [STRUCTURES / "1ABI_H.pdb.gz", STRUCTURES / "1A0J_A.pdb.gz"]
    batch = fs.load_example(trypsin, ALIGNMENTS / "1A0J_A.a3m", config, seed=0, templates=templates, recycles=0)
    total, found = gradients(model, batch)
    assert [name for name, x in found.items() if x is None] == []
    if not randomised:
        torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-8).step()
    return total, found, model.state_dict()


def three_steps(config, randomised):
    runs = (("reference", torch.float64), ("reference", torch.float32), ("native", torch.float32))
    totals, found, weights = zip(*(step(config, *run, randomised) for run in runs), strict=True)
    assert totals[2].item() == pytest.approx(totals[0].item(), rel=1e-5)
    return found, weights


@each_config
def test_from_the_initial_weights(config):
    (exact, stock, ours), (_, stock_weights, our_weights) = three_steps(config, randomised=False)
    assert ours["heads.resolved.weight"].any() == (config.loss.resolved > 0)
    gradient_gap = max((ours[name] - x).abs().max().item() for name, x in stock.items())
    weight_gap, left_out = 0.0, 0
    for name, x in exact.items():
        # Adam's first step turns any gradient into a full step, even one whose sign is only rounding.
        noise = (x.abs() <= 10 * (stock[name] - x).abs().max()) & ((stock[name] != 0) | (ours[name] != 0))
        weight_gap = max(weight_gap, (our_weights[name] - stock_weights[name]).masked_fill(noise, 0).abs().max().item())
        left_out += noise.sum().item()
    moved = sum(x.count_nonzero().item() for x in stock.values())
    print(f"gradients differ by {gradient_gap:.1e}, weights by {weight_gap:.1e}; {left_out:,} of {moved:,} left out")
    assert gradient_gap < 5e-3 and weight_gap < 1e-3 and left_out < 0.005 * moved


@each_config
def test_with_every_weight_randomised(config):
    (exact, stock, ours), _ = three_steps(config, randomised=True)
    # With no recycling the norms of the last pass see only zeros.
    silent = {"recycling.row_norm.weight", "recycling.pair_norm.weight", "recycling.distances.weight"}
    silent |= set() if config.loss.resolved else {"heads.resolved.weight", "heads.resolved.bias"}
    assert {name for name, x in exact.items() if not x.any()} == silent
    errors, stock_errors = relative_errors(ours, exact), relative_errors(stock, exact)
    print(f"worst gradient: native {max(errors.values()):.1e}, reference {max(stock_errors.values()):.1e}")
    assert_within(errors, {name: max(5e-3, 3 * error) for name, error in stock_errors.items()})
