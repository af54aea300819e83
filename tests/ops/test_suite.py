"""Every op on every backend in every dtype, against `reference` in float64."""

import functools
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foldspeed.ops import Ops, shards, tiled
from foldspeed.ops.cases import OPS, Case, Shape
from foldspeed.ops.comparison import relative_errors
from foldspeed.ops.native import library
from tests.support.builds import ARM, EMULATED
from tests.support.devices import HAS_GPU, TRITON, TRITON_DEVICE, device_of, needs_gpu, triton
from tests.support.errors import assert_no_worse_than_stock, assert_within
from tests.support.interpreter import take_wide_tiles

SHAPES = {
    "single": Shape(1, 1),
    "7x17": Shape(7, 17, residual=True),
    "17x7 strided": Shape(17, 7, width=33, heads=3, strided=True, residual=True),
    "3x65 other": Shape(3, 65, width=40, head_width=24, other=True, residual=True),
    "65x7 bare": Shape(65, 7, head_width=16, bare=True),
    "batched": Shape(7, 9, batch=(2, 2), strided=True, residual=True),
    "batch of one": Shape(5, 9, batch=(1,), other=True, residual=True),
    "heads of 48": Shape(7, 17, width=64, head_width=48),
    "heads of 128": Shape(2, 7, heads=1, head_width=128, other=True),
    "long": Shape(2, 141, width=16, heads=2, head_width=8, residual=True),
    "wide": Shape(9, 11, width=300, heads=4, head_width=32),
}
BUILDS = [
    *library.INSTRUCTION_SETS,
    *(pytest.param(name, marks=pytest.mark.slow) for name in (*EMULATED, *ARM)),
]
FLOAT32_BUILDS = [build for build in BUILDS if not getattr(build, "values", [build])[0].endswith("bf16")]
each_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture(autouse=True)
def _several_tiles(request, monkeypatch):
    shape = request.node.callspec.params.get("shape")
    # A pair of that length would otherwise fall into hundreds, which only takes longer.
    pair = request.node.callspec.params["op"] == "triangle_multiplication" and isinstance(shape, Shape)
    monkeypatch.setattr(tiled, "CPU_TILE", max(4000, 8 * shape.n**2 if pair else 0))
    monkeypatch.setattr(shards, "GROUP_BYTES", 2**17)
    if request.node.get_closest_marker("triton"):
        monkeypatch.setattr("foldspeed.ops.triton.steps.WORKSPACE", max(2**16, 64 * shape.n**2 if pair else 0))
        if shape is SHAPES["wide"]:
            take_wide_tiles(monkeypatch)


@functools.cache
def truth(op, shape, seed=0):
    return Case(op, shape, seed).run("reference", torch.float64)


@functools.cache
def stock(op, shape, stored, seed, compute=torch.bfloat16, device="cpu"):
    return Case(op, shape, seed, device).run("reference", stored, compute)


@each_op
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("backend", ["reference", "tiled", TRITON, *FLOAT32_BUILDS], indirect=True)
def test_float32(op, shape, backend):
    found = Case(op, shape, device=device_of(backend)).run(backend, torch.float32)
    assert_within(relative_errors(found, truth(op, shape)), 1e-5)


@triton
@each_op
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    ("stored", "compute"),
    [
        (torch.float16, torch.float16),
        pytest.param(torch.float32, torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, torch.bfloat16, marks=needs_gpu),
        pytest.param(torch.float32, torch.bfloat16, marks=[needs_gpu, pytest.mark.slow]),
    ],
    ids=["fp16", "fp16 stored in fp32", "bf16", "bf16 stored in fp32"],
)
def test_triton_in_16_bits_errs_no_more_than_stock_pytorch(op, shape, stored, compute):
    assert_no_worse_than_stock(
        lambda seed: Case(op, shape, seed, TRITON_DEVICE).run("triton", stored, compute),
        lambda seed: stock(op, shape, stored, seed, compute, TRITON_DEVICE),
        functools.partial(truth, op, shape),
    )


@triton
@pytest.mark.slow
@each_op
@settings(max_examples=3, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.integers(0, 9), n=st.integers(0, 40), strided=st.booleans())
def test_triton_at_any_size_and_bit_for_bit(op, rows, n, strided):
    shape = Shape(rows, n, strided=strided, residual=True)
    first, *again = (Case(op, shape, device=TRITON_DEVICE).run("triton", torch.float32) for _ in range(1 + HAS_GPU))
    assert_within(relative_errors(first, truth(op, shape)), 1e-5)
    assert all(torch.equal(x, second[name]) for second in again for name, x in first.items())


@each_op
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_tiled_in_float64(op, shape):
    assert_within(relative_errors(Case(op, shape).run("tiled", torch.float64), truth(op, shape)), 1e-12)


@each_op
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    "stored",
    [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)],
    ids=["stored in bf16", "stored in fp32"],
)
@pytest.mark.parametrize("backend", ["tiled", *BUILDS], indirect=True)
def test_bfloat16_errs_no_more_than_stock_pytorch(op, shape, stored, backend):
    assert_no_worse_than_stock(
        lambda seed: Case(op, shape, seed).run(backend, stored, torch.bfloat16),
        functools.partial(stock, op, shape, stored),
        functools.partial(truth, op, shape),
    )


@each_op
@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.builds(
        Shape,
        rows=st.integers(0, 20),
        n=st.integers(0, 40),
        width=st.integers(8, 70),
        heads=st.integers(1, 4),
        head_width=st.integers(8, 20),
        strided=st.booleans(),
        bare=st.booleans(),
        other=st.booleans(),
        residual=st.booleans(),
    ),
    threads=st.sampled_from([1, 2, 5, 12]),
)
def test_native_at_any_size_on_any_number_of_threads(op, shape, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        first, second = (Case(op, shape).run("native", torch.float32) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert_within(relative_errors(first, truth(op, shape)), 1e-5)
    assert all(torch.equal(first[name], second[name]) for name in first)


@each_op
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_results_repeat_bit_for_bit(op, shape, dtype):
    for way in ({}, {"gradients": False, "inplace": True}):
        first, second = (Case(op, shape).run("native", dtype, **way) for _ in range(2))
        assert all(x.isfinite().all() and torch.equal(x, second[name]) for name, x in first.items())


@pytest.mark.ci
@pytest.mark.parametrize("op", ["gated_attention", "triangle_multiplication", "outer_product_mean"])
def test_native_past_the_size_of_every_block(op):
    shape = Shape(
        130 if op == "outer_product_mean" else 1, 530, width=8, heads=1, head_width=32 if "outer" in op else 8
    )
    assert_within(relative_errors(Case(op, shape).run("native", torch.float32), truth(op, shape)), 1e-5)


@pytest.mark.parametrize("backend", BUILDS, indirect=True)
@pytest.mark.parametrize("op", ["attention"])
def test_native_where_the_largest_score_or_the_only_key_comes_in_any_block_of_keys(op, backend):
    dtype = torch.bfloat16 if library.build_for(torch.bfloat16).name.endswith("bf16") else torch.float32
    q, k, v = (torch.randn(4, n, 1, 8).to(dtype) for n in (3, 700, 700))
    bias, mask = torch.zeros(1, 1, 3, 700), torch.ones(4, 700, dtype=torch.bool)
    bias[0, 0, 0, 5] = bias[0, 0, 1, 350] = bias[0, 0, 2, 699] = 7
    mask[1, :690] = mask[2, 10:] = mask[3] = False
    found = Ops("native").attention(q, k, v, bias, mask)
    expected = Ops("reference").attention(q.double(), k.double(), v.double(), bias.double(), mask)
    limit = max(1e-5, torch.finfo(dtype).eps)
    assert_within(relative_errors(dict(enumerate(found)), dict(enumerate(expected))), limit)


@each_op
@pytest.mark.parametrize("backend", ["tiled", "native", TRITON])
def test_each_input_can_be_the_only_one_that_is_not_frozen(op, backend):
    shape = replace(SHAPES["7x17"], rows=3, n=5) if backend == "triton" else SHAPES["7x17"]
    names = truth(op, shape).keys() - {"out"}
    for name in names:
        found = Case(op, shape, device=device_of(backend)).run(backend, torch.float32, frozen=names - {name})
        assert_within({name: relative_errors(truth(op, shape) | found, truth(op, shape))[name]}, 1e-5)
        assert found.keys() == {"out", name}


@pytest.mark.parametrize("op", [op for op in OPS if op not in ("attention", "pair_bias", "outer_operands")])
@pytest.mark.parametrize("shape", ["7x17", "17x7 strided", "3x65 other"])
@pytest.mark.parametrize("backend", ["tiled", "native", TRITON])
def test_in_place_only_when_allowed_and_with_gradients_off(op, shape, backend):
    case = Case(op, replace(SHAPES[shape], n=7) if backend == "triton" else SHAPES[shape], device=device_of(backend))
    for gradients, inplace in ((False, False), (True, True), (False, True)):
        found = case.run(backend, torch.float32, gradients=gradients, inplace=inplace)
        assert_within(relative_errors({"out": found["out"]}, {"out": truth(op, case.shape)["out"]}), 1e-5)
        assert torch.equal(case.base, found["out"]) == (inplace and not gradients)


@each_op
@pytest.mark.parametrize("backend", ["tiled", "native", TRITON])
def test_nothing_large_is_saved_and_the_output_may_be_changed(op, backend):
    case, saved = Case(op, replace(SHAPES["7x17"], residual=False), device=device_of(backend)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case.run(backend, torch.float32)
    inputs = {x.untyped_storage().data_ptr() for x in case.leaves.values()}
    others = [x for x in saved if x.untyped_storage().data_ptr() not in inputs]
    large = [tuple(x.shape) for x in others if x.numel() > 17 * 20]  # More than masks and counts.
    core = [(7, 17, 16), (7, 2, 2, 17)]  # Its result, and two numbers for each softmax.
    kept = {
        ("triangle_multiplication", "native"): [(3, 16, 17, 17)],  # The operands and their product.
        ("triangle_multiplication", "triton"): [(3, 16, 32, 32)],
        ("attention", "triton"): core,
        ("gated_attention", "triton"): core,
    }
    assert saved and large == kept.get((op, backend), [])
    getattr(case, op)(Ops(backend))().mul_(2).sum().backward()


@each_op
@pytest.mark.parametrize("backend", ["reference", "tiled", "native", TRITON])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_is_passed_on(op, backend, dtype):
    case = Case(op, Shape(3, 9, bare=True), device=device_of(backend))
    dtype = torch.float16 if (backend, dtype, HAS_GPU) == ("triton", torch.bfloat16, False) else dtype
    case.run(backend, dtype)
    call = getattr(case, op)(Ops(backend))
    next(iter(case.leaves.values())).detach()[0, 0, 0] = torch.nan
    assert call().isnan().any()
