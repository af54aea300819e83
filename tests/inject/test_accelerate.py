import copy
import inspect
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import foldspeed as fs
from foldspeed.inject import survey
from foldspeed.inject.hosts import RULES
from tests.support.foreign import Transition, Trunk
from tests.support.models import ASSETS
from tests.support.ranks import on_ranks, whole_gradients

pytestmark = pytest.mark.filterwarnings("error:.*foldspeed")

X = torch.randn(2, 6, 6, 16, generator=torch.Generator().manual_seed(0))
ALL = {"triangles.0": "triangle multiplication", "triangles.1": "triangle multiplication", "transition": "transition"}


def results(model, call=None):
    model.zero_grad()
    (out := (model if call is None else call)(X.clone().requires_grad_())).sin().sum().backward()
    return {"out": out.detach()} | {name: x.grad for name, x in model.named_parameters()}


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "tiled", "reference"])
def test_it_changes_nothing_but_the_code_and_can_be_undone(backend):
    model = Trunk()
    expected, before, classes = results(model), dict(model.named_parameters()), [*map(type, model.modules())]
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    assert fs.accelerate(fs.accelerate(model, "tiled"), backend) is model
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[1:]
    assert all(before[name] is x for name, x in model.named_parameters()) and [*model.state_dict()] == [*before]
    assert fs.inject.report(model) == fs.inject.Report(ALL, {}) and f"foldspeed={backend}" in repr(model)
    assert type(model.transition).__mro__[1] is Transition
    assert inspect.signature(model.transition.forward) == inspect.signature(Transition().forward)
    assert_same(results(model), expected)
    assert [*map(type, fs.restore(model).modules())] == classes and not fs.inject.report(model).replaced
    assert_close(results(model), expected, rtol=0, atol=0)


def test_copies_pickles_checkpointing_and_compiling():
    expected, model = results(Trunk()), fs.accelerate(Trunk())
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (
            fs.inject.report(other).replaced == ALL and other.transition.fc1.weight is not model.transition.fc1.weight
        )
        assert_same(results(other), expected)
    for is_reentrant in (False, True):
        assert_same(results(model, lambda x: checkpoint(model, x, use_reentrant=is_reentrant)), expected)  # noqa: B023
    assert_same(results(model, torch.compile(model, fullgraph=True, backend="aot_eager")), expected)


def test_the_names_that_pickles_hold_are_kept():
    assert set((ASSETS / "stored/rules.txt").read_text().splitlines()) <= set(RULES)


def parallel_gradients_are_the_same():
    expected = results(Trunk())
    for zero in (0, 3):
        model = fs.parallelize(fs.accelerate(Trunk()), zero=zero)
        found = {"out": results(model)["out"]} | whole_gradients(model)
        assert_same(found, expected)
        assert fs.inject.report(model.undo()).replaced == ALL


@pytest.mark.slow
def test_data_parallelism_and_zero():
    on_ranks(2, parallel_gradients_are_the_same)


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(16, 32)
        self.low_rank = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return super().forward(x) + self.low_rank


def quantised(layer):
    layer.fc1.weight = nn.Parameter(layer.fc1.weight.mul(9).to(torch.int8), requires_grad=False)
    layer.fc1.forward = lambda x: x @ layer.fc1.weight.float().T


CHANGES = {
    "fc1 has a hook": lambda layer: layer.fc1.register_forward_hook(lambda *x: 2 * x[2]),
    "fc1 is not a plain Linear": lambda layer: setattr(layer, "fc1", Adapted()),
    "fc2 is not a plain Linear": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.fc2, "weight", nn.Tanh()
    ),
    "fc1 is not a plain": quantised,
    "norm is not a plain layer norm": lambda layer: setattr(layer, "norm", nn.RMSNorm(16)),
    "weights that foldspeed does not know": lambda layer: setattr(layer, "gain", nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_layer_with_a_child_that_is_not_plain_runs_its_own_code(reason):
    theirs, early, late = Trunk(), Trunk(), fs.accelerate(Trunk())
    for model in (theirs, early, late):
        torch.manual_seed(0)
        CHANGES[reason](model.transition)
    assert_same(fs.accelerate(early)(X), theirs(X))
    with pytest.warns(UserWarning, match=reason):
        assert_same(late(X), theirs(X))
    for model in (early, late):
        assert reason in fs.inject.report(model).left["transition"] and reason in str(fs.inject.report(model))


class Rescaled(Transition):
    def forward(self, x):
        return 1.001 * super().forward(x)


class Detached(Transition):
    def forward(self, x):
        return super().forward(x.detach())


class Dropping(Transition):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Switched(Transition):
    def forward(self, x, with_residual=False):
        return super().forward(x) + x * with_residual


class Overwriting(Transition):
    def forward(self, x, inplace_safe=False, _add_with_inplace=False):
        return x.copy_(super().forward(x)) if inplace_safe else super().forward(x)


class Failing(Transition):
    def forward(self, x):
        raise OSError("no such kernel")


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (Rescaled, "its output is off"),
        (Detached, "its gradient is off"),
        (Dropping, "its output is off"),
        (Switched, "with_residual=True"),
        (Overwriting, "its input afterwards is off"),
        (Failing, "no such kernel"),
    ],
)
def test_a_host_that_has_changed_is_left_and_reported_even_with_zero_weights(changed, reason):
    (model := Trunk(changed)).eval().transition.fc3.weight.data.zero_()
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=reason):
        fs.accelerate(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(model.transition) is changed and len(fs.inject.report(model).replaced) == 2


def test_switches_are_accepted_and_unknown_data_is_not_dropped():
    theirs, ours = Trunk().transition, fs.accelerate(Trunk()).transition
    assert_same(ours(X, 4, use_new_kernel=True), theirs(X))
    assert_same(ours(x=X[0, 0]), theirs(X[0, 0]))
    with pytest.warns(UserWarning, match="called with extra"):
        assert_same(ours(X, extra=X.flip(-1)), theirs(X, extra=X.flip(-1)))


def test_layers_that_are_alike_are_checked_once_even_with_no_weights_and_no_gradients(monkeypatch):
    checked, module = [], inspect.getmodule(survey)
    monkeypatch.setattr(module, "disagreement", lambda *x, check=module.disagreement: checked.append(x) or check(*x))
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        model = fs.accelerate(nn.Sequential(Transition(), Transition(), Transition(8)).bfloat16())
    assert len(checked) == 2 and len(fs.inject.report(model).replaced) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_and_tf32_are_no_obstacle():
    model, products = nn.Sequential(torch.jit.script(nn.Dropout()), Transition()), torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        assert fs.inject.report(fs.accelerate(model)).replaced == {"1": "transition"}
    finally:
        products.fp32_precision = before


def test_a_long_sum_does_not_overflow_float16():
    layer = Trunk().triangles[0]
    layer.p_in.bias.data += 200
    expected = layer(X, mask := torch.ones(X.shape[:-1]))
    with torch.autocast("cpu", torch.float16):
        assert_same(fs.accelerate(layer)(X, mask), expected)


def test_a_model_with_nothing_to_replace_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer that foldspeed knows"):
        fs.accelerate(nn.Linear(2, 2))
