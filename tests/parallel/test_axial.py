"""Axial parallelism on uneven shards, against one process."""

import copy
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import foldspeed as fs
from benchmarks.scaling import block_traffic, counting
from foldspeed.nn.base import randomise
from foldspeed.ops import WHOLE, tiled
from foldspeed.ops.comparison import relative_errors
from foldspeed.parallel.moves import GroupShards
from tests.support.devices import HAS_GPU
from tests.support.errors import assert_within
from tests.support.models import example, small_config
from tests.support.ranks import on_ranks, whole_gradients

RUNS = (("reference", torch.float64, 1e-9), ("tiled", torch.float64, 1e-9), ("native", torch.float32, 5e-3))
CONFIG = small_config(extra_rows=2)  # Some rank has no extra row.


def compare(make, results, runs=RUNS, **plan):
    """`results(model, dtype)` runs it forward and backward, and gives the outputs."""
    torch.manual_seed(1)
    one = fs.accelerate(randomise(make()), "reference").double()
    torch.manual_seed(2)
    truth = results(one, torch.float64) | {name: x.grad for name, x in one.named_parameters()}
    for backend, dtype, limit in runs:
        torch.manual_seed(1)
        model = fs.parallelize(fs.accelerate(randomise(make()), backend).to(dtype), **plan)
        torch.manual_seed(2 + dist.get_rank() % plan["dap"])  # The dropout is that of the group's first rank.
        found = results(model, dtype) | whole_gradients(model)
        assert found.keys() == truth.keys()
        assert_within(relative_errors(found, truth), limit)


def stack_results(s, n, stack, dtype):
    generator, widths = torch.Generator().manual_seed(0), (CONFIG.msa.width, CONFIG.pair.width)
    shapes = [(s, n, widths[0]), (n, n, widths[1])]
    msa, pair, *cotangents = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes * 2)
    masks = [(torch.rand(shape[:2], generator=generator) > 0.2).float() for shape in shapes]
    with torch.no_grad():
        before = copy.deepcopy((msa, pair))
        predicted = stack.eval()(msa, pair, *masks)
        assert all(map(torch.equal, before, (msa, pair)))
    out = stack.train()(msa.requires_grad_(), pair.requires_grad_(), *masks)
    torch.autograd.backward(out, cotangents)
    return dict(enumerate((*predicted, *out, msa.grad, pair.grad)))


def a_stack():
    for s, n, is_first in ((5, 13, False), (1, 5, True)):
        make = partial(fs.nn.EvoformerStack, 2, replace(CONFIG.msa, outer_product_first=is_first), CONFIG.pair)
        compare(make, partial(stack_results, s, n), dap=dist.get_world_size())


def model_results(config, model, dtype):
    batch = example(config)
    total, _ = fs.AlphaFoldLoss(config)(out := model(batch), batch)
    total.backward()
    with torch.no_grad():
        predicted = model.eval()(batch)
    return {f"training {key}": x.detach() for key, x in out.items()} | predicted | {"total": total.detach()}


def alphafold(config=CONFIG, runs=RUNS, **plan):
    tiled.CPU_TILE = 1000  # Several bands on each rank.
    compare(partial(fs.AlphaFold, config), partial(model_results, config), runs, dap=dist.get_world_size(), **plan)


def the_formula_counts_the_bytes_sent():
    ranks, block = dist.get_world_size(), fs.nn.EvoformerStack(1, CONFIG.msa, CONFIG.pair)
    fs.parallel.axial.shard_layers(block, GroupShards(dist.group.WORLD))
    s, n = 2 * ranks, 3 * ranks
    inputs = [torch.randn(*x, requires_grad=True) for x in ((2, n, CONFIG.msa.width), (3, n, CONFIG.pair.width))]
    for training in (False, True):
        with counting() as sent, torch.set_grad_enabled(training):
            msa, pair = block(*inputs, torch.ones(s, n), torch.ones(n, n))
            if training:
                (msa.sum() + pair.sum()).backward()
        assert sum(sent) == pytest.approx(block_traffic(CONFIG.msa, CONFIG.pair, s, n, ranks, 4, training), abs=1)


def different_examples_are_refused():
    block = fs.parallelize(fs.nn.PairBlock(CONFIG.pair), dap=dist.get_world_size())
    with pytest.raises(fs.SettingError, match="given different ones"):
        block(torch.full((4, 4, CONFIG.pair.width), float(dist.get_rank())), torch.ones(4, 4))


@pytest.mark.ci
def test_outputs_and_every_gradient_on_three_ranks_with_dropout_on():
    on_ranks(3, a_stack, alphafold, the_formula_counts_the_bytes_sent, different_examples_are_refused)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_on_other_ranks_with_zero_and_on_a_chain_so_short_that_a_rank_has_no_residue(ranks):
    with_tp = {"tp_plan": {"heads.plddt.1": "column"}, "zero": 3}
    more = partial(alphafold, runs=RUNS[:1], **with_tp), partial(alphafold, small_config(crop=5))
    on_ranks(ranks, a_stack, alphafold, *more, the_formula_counts_the_bytes_sent)


def triangles(backend, dtype, shards, n):
    """Outgoing, then incoming on the transpose. It is the one op that gathers inside itself."""
    torch.manual_seed(0)
    layer = fs.accelerate(randomise(fs.nn.TriangleMultiplication(8, 12)), backend).to(dtype)
    layer.shards = shards
    pair, mask = torch.randn(n, n, 8, generator=torch.Generator().manual_seed(0)).to(dtype), torch.ones(n, n)

    def both(x):
        x = layer(shards.split(x, 0), mask)
        return shards.gather(layer(shards.transpose(x, n), mask), 0, n)

    with torch.no_grad():
        found = {"out": both(pair)}
    (both(pair.requires_grad_()).sin().sum() / shards.size).backward()
    leaves = dict(layer.named_parameters(), pair=pair)
    return found | {name: x.grad if shards is WHOLE else shards.summed(x.grad) for name, x in leaves.items()}


def triton_on_shards():
    warnings.simplefilter("ignore", RuntimeWarning)
    for n in (2, 7):
        found = triangles("triton", torch.float32, GroupShards(dist.group.WORLD), n)
        assert_within(relative_errors(found, triangles("reference", torch.float64, WHOLE, n)), 1e-5)


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU, reason="these ranks are on the CPU, and need the interpreter")
def test_triton_gathers_its_operand_from_uneven_and_empty_shards():
    on_ranks(3, triton_on_shards)
