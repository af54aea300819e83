import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.parallel.parts import local
from tests.support.ranks import PLAN, Awkward, learn, on_ranks


def scales(scaler, overflows):
    return [(scaler.update(each == "!"), scaler.get_scale())[1] for each in overflows]


def test_growth_backoff_hysteresis_and_limits():
    scaler = fs.LossScaler(8, growth_interval=2, hysteresis=2, min_scale=2, max_scale=8)
    assert scales(scaler, "..!.!!!..!....") == [8, 8, 8, 8, 4, 2, 2, 2, 4, 4, 4, 8, 8, 8]


def test_the_counts_are_saved_with_the_scale():
    whole, first, second = (fs.LossScaler(64, growth_interval=3, hysteresis=2) for _ in range(3))
    begun = scales(first, "...!.")
    second.load_state_dict(first.state_dict())
    assert begun + scales(second, "!...") == scales(whole, "...!.!...")
    second.load_state_dict({"version": 1, "scale": 4.0, "clean_steps": 2, "overflows": 1})
    assert scales(second, ".") == [8]
    with pytest.raises(fs.SettingError, match="Upgrade"):
        second.load_state_dict({"version": 2})


@pytest.mark.parametrize("kind", [partial(fs.CPUAdam, eps=1), partial(torch.optim.Adam, eps=1, fused=True)])
@pytest.mark.parametrize("looks", [False, True])
def test_a_scaled_and_clipped_step_is_the_plain_one(kind, looks):
    plain, x, scaler = nn.Linear(3, 2), torch.randn(4, 3), fs.LossScaler(1024)
    optimizer = kind((model := copy.deepcopy(plain)).parameters(), lr=1)
    plain(x).square().sum().backward()
    scaler.scale(model(x).square().sum()).backward()
    for _ in range(2 * looks):
        scaler.unscale_(optimizer)
        assert_close(model.weight.grad, plain.weight.grad)
    assert nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5 and scaler.step(optimizer, max_norm=0.5)
    torch.optim.Adam(plain.parameters(), eps=1, lr=1).step()
    assert_close(model.state_dict(), plain.state_dict())


def test_clipping_by_value_does_not_hide_an_overflow():
    (x := nn.Parameter(torch.ones(2))).grad = torch.tensor([1, torch.inf])
    (scaler := fs.LossScaler()).unscale_(optimizer := torch.optim.SGD([x], lr=1))
    x.grad.clamp_(-1, 1)
    assert not scaler.step(optimizer) and x.tolist() == [1, 1]


def test_a_step_that_the_caller_leaves_out_is_forgotten():
    optimizer, scaler = torch.optim.SGD([x := nn.Parameter(torch.ones(()))]), fs.LossScaler(8)
    for gradient in (torch.inf, 12.0):
        x.grad = torch.tensor(gradient)
        scaler.unscale_(optimizer)
        scaler.update()
    assert (scaler.get_scale(), x.grad) == (4, 3)


def an_overflow_on_one_rank_stops_all(kind, **plan):
    model, scaler = fs.parallelize(Awkward(0), **plan), fs.LossScaler(32)
    optimizer, before = kind(model.parameters(), lr=0.1), fs.full_state_dict(model)
    for is_planted in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(3, 5, dtype=torch.float64)).sum()).backward()
        if is_planted and dist.get_rank() == 1:
            local(model.module.first.bias.grad)[0] = torch.inf
        assert scaler.step(optimizer) != is_planted
        scaler.update()
        assert scaler.get_scale() == 16
        assert torch.equal(fs.full_state_dict(model)["first.weight"], before["first.weight"]) == is_planted


def sharded_steps_with_a_checkpoint(folder, **plan):
    one, settings = Awkward(0), {"lr": 0.05, "weight_decay": 0.1, "eps": 0.01}
    plain = torch.optim.AdamW(one.parameters(), **settings)
    plain.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(one.parameters(), 0.2) is None or None)
    learn(one, plain, range(4))
    for seed, steps in enumerate((range(2), range(2, 4))):
        model, scaler = fs.parallelize(Awkward(seed), **({"zero": 3} if seed else plan)), fs.LossScaler(4 + seed)
        optimizer = fs.HybridAdam(model.parameters(), max_grad_norm=0.2, **settings)
        if seed:
            fs.load_checkpoint(folder, model, optimizer, scaler=scaler)
        learn(model, optimizer, steps)
        fs.save_checkpoint(folder, model, optimizer, scaler=scaler)
    assert_close(fs.full_state_dict(model), dict(one.state_dict()), rtol=1e-6, atol=1e-7)
    assert scaler.get_scale() == 4


def sharded_bfloat16_has_a_sharded_master():
    one, model = Awkward(0).bfloat16(), fs.parallelize(Awkward(0).bfloat16(), zero=3)
    for each in (one, model):
        optimizer = fs.CPUAdam(each.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            each(torch.ones(3, 5, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
    assert_close(fs.full_state_dict(model), dict(one.state_dict()), rtol=0, atol=0)
    master = local(optimizer.state[model.module.first.weight]["master"])
    assert master.dtype == torch.float32 and len(master) < 5


@pytest.mark.ci
def test_on_two_ranks(tmp_path):
    plans = [{}, {"zero": 2, "offload": True}, {"tp": 2, "tp_plan": PLAN}]
    on_ranks(
        2,
        *(partial(an_overflow_on_one_rank_stops_all, x, **y) for x in (fs.CPUAdam, torch.optim.SGD) for y in plans),
        *(partial(sharded_steps_with_a_checkpoint, tmp_path / str(i), **plan) for i, plan in enumerate(plans)),
        sharded_bfloat16_has_a_sharded_master,
    )
