"""An op that is replayed from its record gives what one that is worked out gives, bit for bit."""

import contextlib
import ctypes
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from foldspeed.ops import Ops
from foldspeed.ops.cases import OPS, Case, Shape
from foldspeed.ops.triton import replay
from tests.support.devices import HAS_GPU, TRITON_DEVICE, triton

pytestmark = [triton, pytest.mark.usefixtures("forgetful")]


def like(example, value):
    """`value`, with a tensor for each address where `example` has one."""
    if isinstance(example, torch.Tensor):
        return torch.frombuffer((ctypes.c_char * example.itemsize).from_address(value), dtype=example.dtype)
    return type(example)(*map(like, example, value)) if isinstance(example, tuple) else value


@pytest.fixture
def worked_out(monkeypatch):
    """The ops that were not replayed. The interpreter gets what stands for a compiled kernel, and takes addresses."""
    from triton.runtime.interpreter import InterpretedFunction

    from foldspeed.ops.triton import engine

    interpret, launch, ops = InterpretedFunction.run, engine._launch, []

    class Compiled:
        def __init__(self, function, *examples, grid, warmup, **keywords):
            self.function, self.examples = function, examples
            with _disable_current_modes():
                interpret(function, *examples, grid=grid, warmup=warmup, **keywords)

        def __getitem__(self, grid):
            return lambda *values, stream: interpret(
                self.function, *map(like, self.examples, values), *values[len(self.examples) :], grid=grid, warmup=False
            )

    if not HAS_GPU:
        monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **keywords: Compiled(*args, **keywords))
        monkeypatch.setattr(engine, "_stream", lambda _: 0)
    monkeypatch.setattr(engine, "_launch", lambda op, *rest: ops.append(op) or launch(op, *rest))
    return ops


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("training", [True, False], ids=["training", "in place"])
def test_on_other_tensors_and_in_bands(op, training, worked_out, monkeypatch):
    monkeypatch.setattr("foldspeed.ops.triton.steps.WORKSPACE", 2**12)
    shape = Shape(2, 3, heads=1, strided=training, other=training, residual=True)

    def run(seed):
        with contextlib.nullcontext() if training else torch.inference_mode():
            return Case(op, shape, seed, TRITON_DEVICE).run("triton", torch.float16, gradients=training, inplace=True)

    first, other, before = run(0), run(1), len(worked_out)
    assert all(map(torch.equal, run(0).values(), first.values())) and len(worked_out) == before
    assert not torch.equal(first["out"], other["out"])


def test_another_layout_or_set_of_gradients_has_a_record_of_its_own(worked_out):
    small = Shape(2, 3, residual=True)
    ways = [(small, ()), (small, ()), (small, ["norm.weight"]), (replace(small, strided=True), ())]
    for shape, frozen in ways:
        found, truth = (
            Case("transition", shape, device=TRITON_DEVICE).run(backend, torch.float32, frozen=frozen)
            for backend in ("triton", "reference")
        )
        torch.testing.assert_close(found, truth, rtol=1e-4, atol=1e-4)
    assert len(worked_out) == 7  # Freezing changes nothing in forward.


def test_tensors_that_shared_memory_in_the_record_need_not_later(worked_out):
    both, apart = torch.randn(2, 3, 2, 3, 1, 16, device=TRITON_DEVICE)
    for q, k, v in (*[(both[0], both[1], both[1])] * 3, both, (both[0], apart[1], both[1]), apart):
        found, truth = (Ops(backend).attention(q, k, v) for backend in ("triton", "reference"))
        torch.testing.assert_close(found, truth)
    assert len(worked_out) == 5


def test_a_record_holds_no_tensor_and_frees_each_after_its_last_step(monkeypatch):
    made, alive = [], []

    def function(_):
        out.copy_(((x + 1) * 2).neg().abs())

    def watching(step, buffers, *rest):
        alive.append(sum(each() is not None for each in made))
        run(step, buffers, *rest)
        made.extend([weakref.ref(buffers[step.result])] if step.result else [])

    run = replay._TorchStep.run
    monkeypatch.setattr(replay._TorchStep, "run", watching)
    for value in range(3):
        x, out = torch.full([4], float(value)), torch.empty(4)
        replay.run(function, "test", [x, out], 0)
        assert out.tolist() == [2 * value + 2] * 4
        given = weakref.ref(x)
        x = None
        assert given() is None
    assert alive == [0, 1, 1, 1, 1]
