"""Data parallelism, ZeRO, tensor parallelism and their combinations, against one process."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.parallel import tensor
from foldspeed.parallel.parts import local
from foldspeed.parallel.wrapper import check_plan
from tests.support.models import example, small_config
from tests.support.ranks import (
    PLAN,
    Awkward,
    assert_same_on_all_ranks,
    held_bytes,
    learn,
    on_ranks,
    whole_gradients,
)

ADAM = {"lr": 0.05, "weight_decay": 0.1}


def five_steps(shards_optimizer=False, **plan):
    one, model = Awkward(0), fs.parallelize(Awkward(dist.get_rank()), **plan)
    make = partial(fs.shard_optimizer, optimizer=torch.optim.AdamW) if shards_optimizer else torch.optim.AdamW
    expected = learn(one, torch.optim.AdamW(one.parameters(), **ADAM), range(5))
    assert_close(learn(model, make(model.parameters(), **ADAM), range(5)), expected, rtol=1e-9, atol=0)
    assert min(expected) < 0.5 < max(expected)  # So some steps were clipped.
    assert_close(fs.full_state_dict(model), dict(one.state_dict()), rtol=1e-9, atol=1e-12)
    if not plan:
        assert_same_on_all_ranks(model.state_dict())


def every_stage(**plan):
    for zero in range(4):
        five_steps(**plan, **({"zero": zero} if zero else {}))
    five_steps(True, **plan)
    five_steps(True, zero=3, offload=True, **plan)


def running_statistics_stay_equal():
    model = fs.parallelize(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    model(torch.randn(5, 3) + dist.get_rank()).square().sum().backward()
    assert model.module[1].running_mean.any()
    assert_same_on_all_ranks(model.state_dict())


def compute_dtype_keeps_float32_weights():
    for zero in (0, 3):
        one, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), torch.randn(3, 4)
        model = fs.parallelize(copy.deepcopy(one), zero=zero, compute_dtype=torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):
            (expected := one(x)).sum().backward()
        (found := model(x)).sum().backward()
        assert_close(found, expected, rtol=0, atol=0)
        assert_close(whole_gradients(model), {name: x.grad for name, x in one.named_parameters()})


def a_view_of_a_units_output_may_be_changed_in_place():
    one, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)), torch.randn(2, 3, 4)
    model = fs.parallelize(nn.Sequential(nn.Linear(4, 4), *copy.deepcopy(one)), zero=3)
    one = nn.Sequential(nn.Linear(4, 4), *one)
    one.load_state_dict(fs.full_state_dict(model))
    for each in (one, model):
        each(x).mul_(2).square().sum().backward()
    assert_close(whole_gradients(model), {name: x.grad for name, x in one.named_parameters()})


def linear_layers():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for style, sizes, axis in (("row", (4, 5), -1), ("column", (5, 8), 0), ("row", (5, 2), -1), ("column", (2, 5), 0)):
        one, inputs, cotangent = nn.Linear(*sizes), torch.randn(3, sizes[0]), torch.randn(3, sizes[1])
        model = fs.parallelize(copy.deepcopy(one), tp=ranks, tp_plan={"*": style})
        theirs, ours = (inputs.clone().requires_grad_() for _ in range(2))
        (expected := one(theirs)).backward(cotangent)
        (found := model(ours)).backward(cotangent)
        assert_close((found, ours.grad), (expected, theirs.grad))

        def own(x, axis=axis):
            return (*x.chunk(ranks, axis), *[x.narrow(axis, 0, 0)] * ranks)[rank]

        assert_close(model.weight.grad, own(one.weight.grad))
        assert_close(model.bias.grad, one.bias.grad if style == "row" else own(one.bias.grad))


def zero_holds_a_share():
    one = fs.AlphaFold(config := small_config())
    model = fs.parallelize(copy.deepcopy(one), zero=3)
    optimizer, batch = torch.optim.Adam(model.parameters()), example(config, *[()][: dist.get_rank() % 2])
    fs.AlphaFoldLoss(config)(model(batch), batch)[0].backward()  # Only some ranks have templates.
    optimizer.step()
    state = [x for own in optimizer.state.values() for x in own.values() if x.ndim]
    assert held_bytes([*model.parameters(), *state]) <= 0.3 * 3 * held_bytes(one.parameters())
    assert all(local(x).isfinite().all() for x in model.parameters())
    with pytest.raises(fs.SettingError, match="as many passes"):
        fs.parallelize(nn.Sequential(one), zero=1)(example(config, recycles=dist.get_rank() % 2))


def impossible_plans_are_refused():
    for plan, message in (
        ({"dap": 3}, "4, is not a multiple of dap 3.* one of 1, 2, 4"),
        ({"dap": 2}, "Awkward has none"),
        ({"tp": 2}, "needs a tp_plan"),
        ({"offload": True}, "zero=1, 2 or 3"),
        ({"zero": 1 + dist.get_rank() % 2}, "Rank 1 has another"),
    ):
        with pytest.raises(fs.SettingError, match=message):
            fs.parallelize(Awkward(0), **plan)
    with pytest.raises(fs.SettingError, match="parallel already"):
        fs.parallelize(fs.parallelize(Awkward(0)))


@pytest.mark.ci
def test_every_plan_on_four_ranks():
    plans = every_stage, partial(every_stage, tp=2, tp_plan=PLAN), partial(five_steps, tp=4, tp_plan=PLAN)
    rest = running_statistics_stay_equal, compute_dtype_keeps_float32_weights, impossible_plans_are_refused
    on_ranks(4, *plans, linear_layers, zero_holds_a_share, a_view_of_a_units_output_may_be_changed_in_place, *rest)


def test_one_process_needs_no_launcher():
    try:
        fs.parallelize(nn.Linear(2, 2))
        linear_layers()
        five_steps(zero=3)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("module", "plan", "message"),
    [
        (fs.nn.Transition(4, 2), {"expand": "column"}, "part of a fused Transition"),
        (nn.TransformerEncoderLayer(4, 2), {"*.out_proj": "row"}, "part of a fused MultiheadAttention"),
        (Awkward(0), {"first": "row"}, "tied"),
        (nn.ModuleList([nn.Linear(2, 2)] * 2), {"0": "row"}, "tied"),
        (Awkward(0), {"frist": "row"}, "'frist' names no nn.Linear"),
        (Awkward(0), {"unused": "rows"}, "the style 'rows'"),
        (Awkward(0), {"unused": "row", "un*": "column"}, "both row and column"),
        (Awkward(0), {"unused": "paired_row"}, "5 channels do not divide"),
        (Awkward(0), {"blocks.*.0": "paired_column"}, "only one of"),
    ],
)
def test_a_tp_plan_that_cannot_work(module, plan, message):
    with pytest.raises(fs.SettingError, match=message):
        tensor.resolve(module, plan, 2)


@pytest.mark.parametrize("plan", [(0,), (2, 0), (2, 1, -1), (2, 1, 1, 4), (4, 2, 4)])
def test_numbers_that_cannot_work(plan):
    with pytest.raises(fs.SettingError):
        check_plan(*plan)


ESM = "facebook/esm2_t6_8M_UR50D"
ESM_PLAN = {"*.self.query": "column", "*.self.key": "column", "*.self.value": "column"}
ESM_PLAN |= {"*.attention.output.dense": "row", "*.intermediate.dense": "paired_column"}
ESM_PLAN |= {"*.layer.?.output.dense": "paired_row"}


def esm():
    from transformers import EsmForMaskedLM

    one, tokens = EsmForMaskedLM.from_pretrained(ESM).double().train(), torch.randint(4, 24, (2, 30))
    plain = copy.deepcopy(one)
    (expected := one(tokens, labels=tokens.roll(1)).loss).backward()
    for plan in ({"tp": 2, "tp_plan": ESM_PLAN}, {"zero": 3}):
        model = fs.parallelize(copy.deepcopy(plain), **plan)
        (loss := model(tokens, labels=tokens.roll(1)).loss).backward()
        assert held_bytes(model.parameters()) < 0.55 * held_bytes(one.parameters())
        assert_close(loss, expected, rtol=1e-9, atol=0)
        truth = {name: x.grad for name, x in one.named_parameters() if x.grad is not None}
        assert_close(whole_gradients(model), truth, rtol=1e-6, atol=1e-9)


@pytest.mark.slow
def test_esm2_under_tensor_parallelism_and_zero_3():
    pytest.importorskip("transformers").EsmForMaskedLM.from_pretrained(ESM)  # It is downloaded once, here.
    on_ranks(2, esm)
