"""The whole product on a GPU."""

import json
import warnings
from collections import OrderedDict

import pytest
import torch

import foldspeed as fs
from foldspeed.features import to_device
from foldspeed.nn.base import randomise
from foldspeed.ops import Ops, Residual, autocast
from foldspeed.ops.cases import OPS, Case, Shape
from foldspeed.ops.comparison import relative_errors
from foldspeed.train import Trainer
from tests.support.devices import needs_gpu, triton
from tests.support.errors import assert_no_worse_than_stock, assert_within
from tests.support.models import ASSETS, CYTOCHROME, example, gradients, small_config

pytestmark = [needs_gpu, triton]
DEMO = ASSETS.parents[1] / "examples/demo"


def test_loss_and_gradients_are_those_of_a_cpu_in_float64():
    config = small_config()
    model, batch = randomise(fs.AlphaFold(config)).double(), example(config)
    total, truth = gradients(fs.accelerate(model, "reference"), batch)
    truth = {name: x.clone() for name, x in truth.items()}
    ours, found = gradients(fs.accelerate(model, "triton").float().cuda(), to_device(batch, "cuda"))
    assert ours.item() == pytest.approx(total.item(), rel=1e-5)
    assert_within(relative_errors(found, truth), 5e-3)


def test_the_host_waits_once_in_a_step_to_read_its_figures():
    config = small_config()
    trainer = Trainer(randomise(fs.AlphaFold(config)).cuda(), torch.bfloat16)
    batch = {key: x.contiguous().pin_memory() for key, x in example(config).items()}
    trainer.step([to_device(batch, "cuda")], 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.step((to_device(batch, "cuda") for _ in range(2)), 2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [(x.filename.rpartition("/")[2], x.lineno) for x in caught if "called a synchronizing" in str(x.message)]
    assert [name for name, _ in waits] == ["trainer.py"], waits


def test_a_step_that_is_not_finite_changes_nothing():
    config = small_config()
    trainer, batch = Trainer(randomise(fs.AlphaFold(config)).cuda(), torch.bfloat16), to_device(example(config), "cuda")
    before = {name: x.clone() for name, x in trainer.state().items()}
    trainer.step([batch | {"chi_angles": batch["chi_angles"] * torch.nan}], 1)
    assert all(torch.equal(x, before[name]) for name, x in trainer.state().items())


def test_training_resumes_exactly_and_moves_to_a_cpu_and_prediction_agrees_there(tmp_path):
    def losses(name):
        return [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # No op falls back.
        for name, stops in (("whole", [6]), ("broken", [2, 6])):
            for steps in stops:
                weights = fs.train(DEMO, tmp_path / name, preset="tiny", steps=steps, batch_size=2)
    assert losses("whole") == losses("broken") and len(losses("whole")) == 6
    fs.train(DEMO, tmp_path / "whole", steps=7, device="cpu", precision="fp32")
    assert len(losses("whole")) == 7
    gpu, cpu = (
        fs.predict(CYTOCHROME[1], tmp_path / device, weights, device=device, precision="fp32")[0]
        for device in ("auto", "cpu")
    )
    torch.testing.assert_close(gpu.chain.positions, cpu.chain.positions, rtol=0, atol=1e-3)


def block_and_inputs():
    sizes = (5, 20, 256), (20, 20, 128)
    inputs = [torch.randn(size, device="cuda").bfloat16().requires_grad_() for size in sizes]
    masks = [torch.ones(size[:2], device="cuda") for size in sizes]
    return randomise(fs.nn.EvoformerBlock()).cuda(), (*inputs, *masks, torch.tensor(3, device="cuda"))


def test_a_block_compiles_as_one_graph_with_its_first_use_check_inside():
    (block, inputs), found = block_and_inputs(), []
    for module in (torch.compile(block, fullgraph=True), block):
        with autocast(torch.bfloat16, "cuda"):
            msa, pair = module(*inputs)
        found.append((msa, pair, torch.autograd.grad(msa.sum() + pair.sum(), inputs[1])))
    torch.testing.assert_close(*found, rtol=0.05, atol=0.05)


@torch.no_grad()
def test_a_block_can_be_captured_in_a_cuda_graph():
    (block, inputs), graph = block_and_inputs(), torch.cuda.CUDAGraph()
    with autocast(torch.bfloat16, "cuda"):
        block.eval()(*inputs)
        with torch.cuda.graph(graph):
            captured = block(*inputs)
        inputs[1].normal_()
        graph.replay()
        assert all(map(torch.equal, captured, block(*inputs)))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("width", [128, 256])
def test_every_setting_that_tuning_may_pick_is_right_and_repeats_bit_for_bit(op, width, monkeypatch):
    from foldspeed.ops.triton import launching, replay, tiles

    shape, listed = Shape(5, 161, width=width, heads=4, head_width=32, residual=True), tiles.candidates

    def run(backend, dtype):
        return lambda seed: Case(op, shape, seed, "cuda").run(backend, dtype)

    for turn in range(3):
        monkeypatch.setattr(launching, "_chosen", {})
        monkeypatch.setattr(replay, "_records", OrderedDict())
        monkeypatch.setattr(tiles, "candidates", lambda *key, turn=turn: listed(*key)[: turn + 1][-1:])
        ours = run("triton", torch.bfloat16)
        assert_no_worse_than_stock(ours, run("reference", torch.bfloat16), run("reference", torch.float64))
        assert all(map(torch.equal, ours(0).values(), ours(0).values()))


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["outgoing", "starting", "transition"])
@pytest.mark.parametrize("turned", [False, True])
@torch.no_grad()
def test_a_pair_of_more_than_2_to_the_31_elements(layer, turned):
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("it needs 40 GB")
    n, module = 4111, getattr(randomise(fs.nn.PairBlock()).cuda(), layer)
    pair = torch.randn(n, n, 128, dtype=torch.bfloat16, device="cuda")
    pair, mask = pair.transpose(0, 1) if turned else pair, (torch.rand(n, n, device="cuda") > 0.1).float()
    rows = torch.tensor([0, n // 2, n - 1], device="cuda")

    module.ops = Ops("tiled")
    with autocast(torch.bfloat16, "cuda"):
        if layer == "starting":
            bias = module.bias_from(pair, module.norm, module.pair_bias)
            expected = module.attend(pair[rows], mask[rows], bias, None)
        else:
            expected = module(pair[rows]) if layer == "transition" else module(pair, mask)[rows]
        before, module.ops = pair[rows].float(), Ops("triton")
        found = module(pair, *[mask][: layer != "transition"], Residual(pair, inplace=True))[rows] - before
    torch.cuda.empty_cache()
    # Both are in bfloat16, and ours was rounded with the larger pair. A wrong offset errs by 1.
    assert_within(relative_errors(dict(enumerate(found)), dict(enumerate(expected))), 0.15)
