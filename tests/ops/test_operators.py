"""The fused ops as torch operators."""

from dataclasses import replace

import pytest
import torch

from foldspeed.ops import Affine, Ops, TransitionWeights, TriangleWeights
from foldspeed.ops.cases import OPS, Case, Shape
from tests.support.calls import Calls
from tests.support.devices import TRITON, device_of

each_backend = pytest.mark.parametrize("backend", ["native", TRITON])
STRIDED = Shape(7, 9, strided=True, residual=True)


def calls_of(op, shape, dtype=torch.float32, backend="native"):
    with Calls() as calls:
        Case(op, shape, device=device_of(backend)).run(backend, dtype)
    assert [function.name() for function, _ in calls.seen] == [f"foldspeed::{op}", f"foldspeed::{op}_backward"]
    return calls.seen


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("shape", "dtype", "backend"),
    [
        (STRIDED, torch.float32, "native"),
        pytest.param(replace(STRIDED, rows=2, n=3), torch.float32, "triton", marks=pytest.mark.triton),
        pytest.param(replace(STRIDED, strided=False, other=True), torch.bfloat16, "native", marks=pytest.mark.ci),
        pytest.param(Shape(3, 5, bare=True), torch.float32, "native", marks=pytest.mark.ci),
    ],
    ids=["strided", "triton", "other", "bare"],
)
def test_opcheck(op, shape, dtype, backend):
    for (function, arguments), forward in zip(calls_of(op, shape, dtype, backend), (True, False), strict=True):
        arguments = [
            x.detach().requires_grad_(forward and x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        torch.library.opcheck(function, tuple(arguments))


@pytest.mark.parametrize("op", OPS)
@each_backend
def test_a_kernel_refuses_any_tensor_that_is_too_short_before_it_reads_it(op, backend):
    for function, arguments in calls_of(op, STRIDED, backend=backend):
        for i, x in list(enumerate(arguments))[1:]:  # The first sets the sizes.
            for axis in range(x.ndim) if isinstance(x, torch.Tensor) else ():
                if x.shape[axis] > 2:
                    shorter = x.detach().narrow(axis, 0, x.shape[axis] - 1).clone()
                    with torch.no_grad(), pytest.raises((ValueError, RuntimeError)):
                        function(*arguments[:i], shorter, *arguments[i + 1 :])


def test_weights_are_read_on_every_call():
    layers = [Affine(torch.randn(*shape)) for shape in ((8,), (16, 8), (8, 16))]
    weights, x = TransitionWeights(layers[0], layers[1], None, layers[2]), torch.randn(2, 3, 8)
    before = Ops("native").transition(x, weights)
    layers[2].weight.mul_(2)
    assert torch.equal(Ops("native").transition(x, weights), 2 * before)


def test_kernels_leave_denormal_numbers_alone_afterwards():
    Case("transition", STRIDED).run("native", torch.float32)
    assert (torch.full((100_000,), 1e-39) * 2 > 0).all()


@each_backend
def test_backward_can_run_twice_on_what_forward_kept(backend, on_its_device):
    layers = [Affine(torch.randn(*shape)) for shape in ((8,), *[(8, 8)] * 4, (8,), (8, 8), (8, 8))]
    x = torch.randn(5, 5, 8, requires_grad=True)
    total = Ops(backend).triangle_multiplication(x, None, TriangleWeights(*layers)).square().sum()
    first, second = (torch.autograd.grad(total, x, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)
