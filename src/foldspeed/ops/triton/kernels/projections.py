"""The two ends of a sub-layer: from its input to the core's operands, and from the core's result to the sum."""

import triton
import triton.language as tl

from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton.kernels.pieces import (
    copy_update_gradient,
    input_gradient,
    load,
    load_per_token,
    load_weight,
    locate,
    normalise,
    normed_linear,
    plus_bias,
    sigmoid,
    store,
    store_update,
)
from foldspeed.ops.triton.views import Tokens


@triton.jit(do_not_specialize=["mask_row", "mask_column", "rows", "n"])
def project(
    out: Tokens,
    x: Tokens,
    norm: Affine,
    layer: Affine,
    gate: "Affine | None",
    normed_copy: "Tokens | None",
    mask: "tl.tensor | None",
    mask_row: tl.tensor,
    mask_column: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = layer(y) sigmoid(gate(y)) mask, where y = norm(x)."""
    at = locate(tl.program_id(0), rows, n, BM)
    normed = normalise(x, norm, eps, at, normed_copy, layer.weight.dtype.element_ty, WIDTH, BK)
    if mask is not None:
        kept = load_per_token(mask, mask_row, mask_column, at)
    for start in range(0, OUTPUTS, BN):
        outputs = start + tl.arange(0, BN)
        values = normed_linear(x, norm, at, normed, layer, outputs, OUTPUTS, WIDTH, BK, PRECISION)
        if gate is not None:
            values *= sigmoid(normed_linear(x, norm, at, normed, gate, outputs, OUTPUTS, WIDTH, BK, PRECISION))
        if mask is not None:
            values *= kept
        store(out, at, outputs, values, OUTPUTS)


@triton.jit(do_not_specialize=["mask_row", "mask_column", "rows", "n"])
def project_backward(
    d_layer: Tokens,
    d_gate: "Tokens | None",
    grad: Tokens,
    x: Tokens,
    norm: Affine,
    layer: Affine,
    gate: "Affine | None",
    normed_copy: Tokens,
    mask: "tl.tensor | None",
    mask_row: tl.tensor,
    mask_column: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """From the gradient of `project`'s result to those of what its two layers give."""
    at = locate(tl.program_id(0), rows, n, BM)
    normed = normalise(x, norm, eps, at, normed_copy, layer.weight.dtype.element_ty, WIDTH, BK)
    if mask is not None:
        kept = load_per_token(mask, mask_row, mask_column, at)
    for start in range(0, OUTPUTS, BN):
        outputs = start + tl.arange(0, BN)
        d_values = load(grad, at, outputs, OUTPUTS).to(tl.float32)
        if mask is not None:
            d_values *= kept
        if gate is not None:
            opening = sigmoid(normed_linear(x, norm, at, normed, gate, outputs, OUTPUTS, WIDTH, BK, PRECISION))
            values = normed_linear(x, norm, at, normed, layer, outputs, OUTPUTS, WIDTH, BK, PRECISION)
            d_values *= opening
            store(d_gate, at, outputs, d_values * values * (1 - opening), OUTPUTS)
        store(d_layer, at, outputs, d_values, OUTPUTS)


@triton.jit(do_not_specialize=["divisor_row", "divisor_column", "rows", "n"])
def finish(
    out: Tokens,
    core: Tokens,
    gate: "Tokens | None",
    layer: Affine,
    scale: "Tokens | None",
    addend: "Tokens | None",
    divisor: "tl.tensor | None",
    divisor_row: tl.tensor,
    divisor_column: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = addend + scale layer(core sigmoid(gate)) / divisor."""
    blocks: tl.constexpr = (WIDTH + BN - 1) // BN
    at = locate(tl.program_id(0) // blocks, rows, n, BM)
    outputs = tl.program_id(0) % blocks * BN + tl.arange(0, BN)
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, INPUTS, BK):
        inputs = start + tl.arange(0, BK)
        values = load(core, at, inputs, INPUTS, RUN)
        if gate is not None:
            values = (values * sigmoid(load(gate, at, inputs, INPUTS).to(tl.float32))).to(values.dtype)
        weight = load_weight(layer, outputs[None, :], inputs[:, None], WIDTH, INPUTS)
        total = tl.dot(values, weight, total, input_precision=PRECISION)
    total = plus_bias(total, layer, outputs, WIDTH)
    if divisor is not None:
        total *= 1 / load_per_token(divisor, divisor_row, divisor_column, at)
    store_update(out, scale, addend, at, outputs, total, WIDTH)


@triton.jit(do_not_specialize=["divisor_row", "divisor_column", "rows", "n"])
def finish_backward(
    d_core: Tokens,
    d_gate: "Tokens | None",
    d_layer: Tokens,
    gated: "Tokens | None",
    grad: Tokens,
    core: "Tokens | None",
    gate: "Tokens | None",
    layer: Affine,
    scale: "Tokens | None",
    divisor: "tl.tensor | None",
    divisor_row: tl.tensor,
    divisor_column: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The gradients of `finish`'s operands and of what its layer gives; and `gated`, which is what the layer takes."""
    at = locate(tl.program_id(0), rows, n, BM)
    if divisor is not None:
        divisor = load_per_token(divisor, divisor_row, divisor_column, at)
    held = copy_update_gradient(grad, scale, divisor, at, d_layer, WIDTH, BK)
    for start in range(0, INPUTS, BN):
        inputs = start + tl.arange(0, BN)
        d_values = input_gradient(grad, scale, divisor, at, held, layer, inputs, INPUTS, WIDTH, BK, PRECISION)
        if gate is not None:
            opening = sigmoid(load(gate, at, inputs, INPUTS).to(tl.float32))
            values = load(core, at, inputs, INPUTS) * opening
            store(gated, at, inputs, values, INPUTS)
            store(d_gate, at, inputs, d_values * values * (1 - opening), INPUTS)
            d_values *= opening
        store(d_core, at, inputs, d_values, INPUTS, RUN)
