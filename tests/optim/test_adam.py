import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.ops.native.library import INSTRUCTION_SETS
from foldspeed.optim import update
from tests.support.devices import HAS_GPU

SHAPES = [(), (0, 3), (1,), (17, 5), (4, 3, 2, 2), (130,)]
OURS = pytest.mark.parametrize("ours", [fs.CPUAdam, fs.HybridAdam])
DEVICES = pytest.mark.parametrize("device", ["cpu", *(["cuda"] if HAS_GPU else [])])


@pytest.fixture(autouse=True, params=["our kernel", "torch's kernel"])
def _kernel(request, monkeypatch):
    if request.param == "torch's kernel":
        monkeypatch.setattr(update, "_suits_our_kernel", lambda _: False)


def parameters(dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).bfloat16().half().to(device, dtype) for shape in shapes]
    return [nn.Parameter(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x) for x in values]


def groups(own):
    return [{"params": own[:4]}, {"params": own[4:], "lr": 3e-3, "weight_decay": 0.0}]


def steps(optimizer, numbers, rounded=torch.float32, before=lambda: None):
    """The last parameter has a gradient only in every third step."""
    own = [x for group in optimizer.param_groups for x in group["params"]]
    for number in numbers:
        generator = torch.Generator().manual_seed(number)
        for x in own:
            x.grad = torch.empty_like(x).copy_(torch.randn(x.shape, generator=generator).to(rounded))
        own[-1].grad = None if number % 3 else own[-1].grad
        before()
        optimizer.step()


def assert_near(found, expected, atol=1e-6):
    assert_close([x.detach().cpu() for x in found], [x.detach() for x in expected], rtol=0, atol=atol)


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@OURS
@DEVICES
@pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.Adam])
@pytest.mark.parametrize("more", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.9)}])
def test_100_steps_with_a_save_and_load_match_torch(ours, theirs, more, device):
    expected, found, more = parameters(), parameters(device=device), more | {"weight_decay": 0.1}
    steps(theirs(groups(expected), **more), range(100))
    first = ours(groups(found), adamw_mode=theirs is torch.optim.AdamW, **more)
    steps(first, range(50))
    (second := ours(groups(found), lr=7)).load_state_dict(reloaded(first))
    steps(second, range(50, 100))
    assert_near(found, expected)
    assert not torch.allclose(expected[3], parameters()[3], atol=1e-3)


@OURS
@DEVICES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_follow_a_float32_master(ours, dtype, device, monkeypatch):
    monkeypatch.setattr(update, "_IN_CACHE", 32)
    expected, found = parameters(), parameters(dtype, device)
    steps(torch.optim.AdamW(groups(expected), weight_decay=0.1), range(100), dtype)
    steps(first := ours(groups(found), weight_decay=0.1), range(50), dtype)
    (second := ours(groups(found))).load_state_dict(reloaded(first))
    steps(second, range(50, 100), dtype)
    masters = [second.state[x]["master"] for x in found]
    assert_near(masters, expected)
    assert_near(found, [x.to("cpu", dtype) for x in masters], atol=0)
    assert ours is fs.HybridAdam or all(x.is_cpu for state in second.state.values() for x in state.values())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=5), st.integers(1, 100))
def test_batches_hold_every_element_once(shapes, most):
    entries = [update.Entry(x, x, x, (x, x), torch.zeros(())) for x in map(torch.zeros, shapes)]
    for batch in update._batches(entries, most):
        assert len(batch) == 1 or sum(x.master.numel() for x in batch) <= most
        torch._foreach_add_([x.master for x in batch], 1)
    assert all((x.master == 1).all() for x in entries)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_update_unscales_and_clips(dtype):
    wide = torch.promote_types(dtype, torch.float32)
    expected, found, settings = parameters(wide), parameters(dtype), {"eps": 0.1, "weight_decay": 0}
    steps(torch.optim.Adam(expected, **settings), range(9), dtype, lambda: nn.utils.clip_grad_norm_(expected, 2))
    ours = fs.HybridAdam(found, max_grad_norm=2, **settings)
    step, ours.step = ours.step, lambda: step(divisor=8)
    steps(ours, range(9), dtype, lambda: [x.grad.mul_(8) for x in found if x.grad is not None])
    assert_near([ours.state[x].get("master", x) for x in found], expected)


@pytest.mark.parametrize(
    "backend", ["native", *(pytest.param(x, marks=pytest.mark.slow) for x in INSTRUCTION_SETS)], indirect=True
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_span_and_share_tasks(backend, dtype):
    shapes, threads = [(2**16 + 3,), (5,), (2**15,), (0,), (20_001,), (20_002,), (7,)], torch.get_num_threads()
    expected, found = parameters(shapes=shapes), parameters(dtype, shapes=shapes)
    steps(torch.optim.AdamW(expected), range(4), dtype)
    torch.set_num_threads(3)
    try:
        steps(ours := fs.CPUAdam(found, weight_decay=0.01), range(4), dtype)
    finally:
        torch.set_num_threads(threads)
    assert_near(masters := [ours.state[x].get("master", x) for x in found], expected)
    assert_near(found, [x.to(dtype) for x in masters], atol=0)


def test_a_parameter_that_has_changed_its_shape_is_refused():
    steps(optimizer := fs.CPUAdam(own := parameters(shapes=[(4,)])), [0])
    own[0].data = torch.ones(400)
    with pytest.raises(fs.SettingError, match=r"exp_avg has shape \[4\]"):
        steps(optimizer, [0])


def test_a_gradient_or_a_moment_of_another_size_never_reaches_a_kernel():
    steps(optimizer := fs.CPUAdam(own := parameters(shapes=[(400,)])), [0])
    optimizer.state[own[0]]["exp_avg"].data = torch.empty(0)
    with pytest.raises(fs.SettingError, match=r"exp_avg has shape \[0\]"):
        optimizer.step()
    own[0].grad.data = torch.ones(4)
    with pytest.raises(fs.SettingError, match=r"gradient has shape \[4\]"):
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_and_moments_that_are_laid_out_anew_keep_their_values(dtype):
    results = []
    for is_changed in (False, True):
        steps(optimizer := fs.CPUAdam(own := parameters(dtype, shapes=[(30, 30)])), [0])
        if is_changed:
            own[0].data = own[0].data.t().contiguous().t()
            state = optimizer.state[own[0]]
            state["exp_avg"].data, state["exp_avg_sq"].data = state["exp_avg"].double(), state["exp_avg_sq"].double()
        steps(optimizer, [3])
        results.append(optimizer.state[own[0]].get("master", own[0]).detach())
    assert_close(*results, rtol=0, atol=1e-6)


def test_tensors_with_no_memory_are_not_given_to_our_kernel():
    with FakeTensorMode():
        (x := nn.Parameter(torch.ones(300))).grad = torch.ones(300)
        (optimizer := fs.CPUAdam([x])).step()
    assert optimizer.state[x]["exp_avg"].shape == (300,)


def test_schedulers_closures_new_groups_and_copies():
    def learn(kind):
        torch.manual_seed(0)
        model, x = nn.Linear(3, 2), torch.randn(5, 3)
        (optimizer := kind([model.weight], weight_decay=0.1)).add_param_group({"params": [model.bias]})
        model, optimizer = copy.deepcopy((model, optimizer))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return [(optimizer.step(closure), scheduler.step())[0] for _ in range(20)]

    assert_near(learn(fs.CPUAdam), learn(torch.optim.AdamW))


def test_state_passes_to_and_from_torch():
    expected, found = parameters(), parameters()
    steps(torch.optim.AdamW(expected), range(9))
    steps(first := torch.optim.AdamW(found), range(3))
    (second := fs.HybridAdam(found)).load_state_dict(reloaded(first))
    steps(second, range(3, 6))
    first.load_state_dict(reloaded(second))
    steps(first, range(6, 9))
    assert_near(found, expected)


def test_weights_that_are_loaded_later_are_not_overwritten_by_the_master():
    (x,) = parameters(torch.bfloat16, shapes=[(4,)])
    steps(optimizer := fs.CPUAdam([x], lr=1e-5), [0])
    fine = optimizer.state[x]["master"].clone()
    with torch.no_grad():
        x[:2] = 5
    optimizer.param_groups[0]["lr"] = 0
    steps(optimizer, [3])
    assert x[:2].tolist() == [5, 5] and torch.equal(optimizer.state[x]["master"][2:], fine[2:])
    assert not torch.equal(fine[2:], x[2:].float())


@pytest.mark.parametrize("_kernel", ["our kernel"], indirect=True)
def test_our_kernel_sees_a_change_through_data():
    steps(optimizer := fs.CPUAdam(own := parameters(torch.bfloat16, shapes=[(37,)]), lr=1e-5), [0])
    own[0].data.clamp_(-0.5, 0.5)
    steps(optimizer, [3])
    assert own[0].abs().max() == 0.5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_step_whose_norm_is_not_finite_is_skipped(bad):
    optimizer = fs.HybridAdam(own := parameters(), max_grad_norm=torch.inf)
    with pytest.warns(RuntimeWarning, match="skipped"):
        steps(optimizer, [0], before=lambda: own[2].grad.fill_(bad))
    assert_near(own, parameters(), atol=0)
    assert optimizer.has_skipped and not optimizer.state
    steps(optimizer, [1])
    assert not optimizer.has_skipped and not torch.equal(own[2], parameters()[2])


def test_state_stays_on_the_device_up_to_the_budget():
    own = [torch.empty(n, device="meta", dtype=dtype) for n, dtype in ((10, torch.half), (99, torch.float), (10, None))]
    for optimizer, kinds in (
        (fs.HybridAdam(own, device_budget=200), ["meta", "cpu", "meta"]),
        (fs.HybridAdam(own, device_budget=199), ["meta", "cpu", "cpu"]),
        (fs.CPUAdam(own), ["cpu"] * 3),
    ):
        assert [optimizer.home(x).type for x in own] == kinds == [optimizer.home(x).type for x in own]


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (1, 0)}, {"max_grad_norm": 0}, {"device_budget": -1}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(fs.SettingError, match=next(iter(bad))):
        fs.HybridAdam(parameters(), **bad)


def test_a_sparse_gradient_and_another_models_state_are_refused():
    (table := nn.Embedding(3, 2, sparse=True))(torch.tensor(1)).sum().backward()
    with pytest.raises(fs.SettingError, match="dense"):
        fs.CPUAdam(table.parameters()).step()
    steps(other := fs.CPUAdam(parameters(shapes=[(5,)])), [0])
    with pytest.raises(fs.SettingError, match=r"shape \[5\]"):
        fs.CPUAdam(table.parameters()).load_state_dict(other.state_dict())
