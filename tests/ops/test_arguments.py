"""Arguments that no layer of ours passes, and that a caller of the ops may."""

from dataclasses import replace

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.ops import Affine, AttentionWeights, Ops, Residual, TransitionWeights, TriangleWeights
from foldspeed.ops.cases import OPS, Case, Shape
from tests.support.devices import TRITON


def each_backend(test):
    test = pytest.mark.usefixtures("on_its_device")(test)
    return pytest.mark.parametrize("backend", ["reference", "tiled", "native", TRITON])(test)


NORM = Affine(torch.ones(8))


def linear(outputs=8, inputs=8, seed=0):
    return Affine(
        torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed), device="cpu") / inputs**0.5
    )


TRANSITION = TransitionWeights(NORM, linear(16), None, linear(8, 16))
ATTENTION = AttentionWeights(NORM, *(linear(seed=seed) for seed in range(5)))
TRIANGLE = TriangleWeights(NORM, *(linear(seed=seed) for seed in range(4)), NORM, linear(), linear())


def here(weights):
    return tree_map_only(torch.Tensor, lambda x: x.to(torch.get_default_device()), weights)


UPDATES = {
    "transition": lambda ops, x, residual: ops.transition(x, here(TRANSITION), residual),
    "gated_attention": lambda ops, x, residual: ops.gated_attention(x, None, None, here(ATTENTION), 2, residual),
    "triangle": lambda ops, x, residual: ops.triangle_multiplication(x, None, here(TRIANGLE), residual=residual),
}
each_update = pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)


@each_backend
@each_update
@torch.no_grad()
def test_an_input_that_is_another_view_of_the_residual_is_not_overwritten_while_it_is_read(backend, update):
    base = torch.randn(20, 20, 8) if backend == "triton" else torch.randn(40, 40, 8)
    expected = base + update(Ops("reference"), base.transpose(0, 1), None)
    torch.testing.assert_close(update(Ops(backend), base.transpose(0, 1), Residual(base, inplace=True)), expected)


@each_backend
@each_update
@pytest.mark.parametrize("shape", [(1, 4, 4, 8), (3, 4, 4, 8), (4, 4, 8), (2, 1, 4, 8)])
def test_a_residual_of_another_shape_is_refused(backend, update, shape):
    with pytest.raises(ValueError, match="The residual has shape"):
        update(Ops(backend), torch.randn(2, 4, 4, 8), Residual(torch.randn(shape)))


@each_backend
def test_operands_that_do_not_match_are_refused(backend):
    with pytest.raises(ValueError, match="one batch"):
        Ops(backend).outer_product_mean(torch.randn(2, 3, 4, 5), torch.randn(3, 3, 4, 5), torch.ones(()), linear(8, 16))
    for name in ("left", "left_gate", "right", "right_gate"):
        for layer in (linear(16), Affine(linear().weight, torch.zeros(16))):
            with pytest.raises(ValueError, match="one shape"), torch.no_grad():
                Ops(backend).triangle_multiplication(torch.randn(4, 4, 8), None, TRIANGLE._replace(**{name: layer}))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("residual", [False, True])
def test_an_empty_batch(op, residual):
    case = Case(op, replace(Shape(3, 5), batch=(0,), residual=residual))
    torch.testing.assert_close(case.run("native", torch.float32), case.run("reference", torch.float32))


@torch.no_grad()
def test_a_weight_that_wraps_other_tensors_is_not_taken_for_memory():
    weight, x = TRANSITION.expand.weight, torch.randn(3, 4, 8)
    expected = Ops("native").transition(x, TRANSITION, Residual(x))
    wrapped = TRANSITION._replace(expand=Affine(TwoTensor(weight, weight.clone())))
    assert torch.equal(Ops("native").transition(x, wrapped, Residual(x, inplace=True)).a, expected)


@each_backend
def test_the_largest_bias_picks_its_key(backend):
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    bias = torch.zeros(1, 2, 5, 5).index_fill(-1, torch.tensor(1), torch.finfo().max)
    torch.testing.assert_close(Ops(backend).attention(q, k, v, bias), v[:, 1:2].expand_as(v))


@each_backend
@pytest.mark.parametrize("side", ["left_gate", "right_gate", "gate"])
def test_one_gate_of_three_can_be_left_out(backend, side):
    weights, x, found = here(TRIANGLE._replace(**{side: None})), torch.randn(5, 5, 8, requires_grad=True), []
    for name in ("reference", backend):
        out = Ops(name).triangle_multiplication(x, None, weights)
        found.append((out, torch.autograd.grad(out.square().sum(), x)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["native", "tiled"])
def test_a_batch_is_updated_in_place(backend):
    layer, x = fs.accelerate(randomise(fs.nn.Transition(8, 2)), backend), torch.randn(3, 2, 4, 5, 8).transpose(0, 1)
    scale = torch.rand(2, 3, 1, 5, 8)
    with torch.no_grad():
        expected = x + scale * layer(x)
        assert layer(x, Residual(x, scale, inplace=True)).data_ptr() == x.data_ptr()
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("backend", ["tiled", "reference"])
def test_the_outer_product_of_a_deep_alignment_does_not_overflow_float16(backend):
    a, count, output = 5 + torch.randn(3, 2, 5000), torch.full((3, 3), 5000.0), Affine(torch.rand(4, 4), torch.rand(4))
    expected = Ops("reference").outer_product_mean(a, a, count, output)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(Ops(backend).outer_product_mean(a, a, count, output), expected, rtol=2e-3, atol=0)
