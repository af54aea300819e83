"""The end of triangle multiplication: from the product's planes to the sum."""

import triton
import triton.language as tl

from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton.kernels.pieces import (
    locate,
    normalise,
    normed_linear,
    sigmoid,
    store,
    store_update,
    update_gradient,
)
from foldspeed.ops.triton.views import Tokens


@triton.jit(do_not_specialize=["rows", "n"])
def triangle_output(
    out: Tokens,
    x: Tokens,
    product: Tokens,
    norm: Affine,
    product_norm: Affine,
    layer: Affine,
    gate: "Affine | None",
    scale: "Tokens | None",
    addend: "Tokens | None",
    eps: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """out = addend + scale layer(product_norm(product)) sigmoid(gate(norm(x))).

    A program writes SPAN outputs. If those are all, `out` may be `x`.
    """
    blocks: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN
    at = locate(tl.program_id(0) // blocks, rows, n, BM)
    edges = normalise(product, product_norm, eps, at, None, layer.weight.dtype.element_ty, HIDDEN, BK)
    if gate is not None:
        normed = normalise(x, norm, eps, at, None, layer.weight.dtype.element_ty, WIDTH, BK)
    step: tl.constexpr = BN if WIDTH <= BK and BN < SPAN else SPAN  # Unless `x` is held, each step would read it again.
    for start in range(0, SPAN, step):
        outputs = tl.program_id(0) % blocks * SPAN + start + tl.arange(0, step)
        update = normed_linear(product, product_norm, at, edges, layer, outputs, OUTPUTS, HIDDEN, BK, PRECISION)
        if gate is not None:
            update *= sigmoid(normed_linear(x, norm, at, normed, gate, outputs, OUTPUTS, WIDTH, BK, PRECISION))
        tl.debug_barrier()  # No thread is still reading `x`.
        store_update(out, scale, addend, at, outputs, update, OUTPUTS)


@triton.jit(do_not_specialize=["rows", "n"])
def triangle_output_backward(
    d_layer: Tokens,
    d_gate: "Tokens | None",
    edges_copy: Tokens,
    grad: Tokens,
    x: Tokens,
    product: Tokens,
    norm: Affine,
    product_norm: Affine,
    layer: Affine,
    gate: "Affine | None",
    scale: "Tokens | None",
    eps: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """The gradients of what the two layers give; and `edges_copy`, which is what `layer` takes."""
    at = locate(tl.program_id(0), rows, n, BM)
    edges = normalise(product, product_norm, eps, at, edges_copy, layer.weight.dtype.element_ty, HIDDEN, BK)
    if gate is not None:
        normed = normalise(x, norm, eps, at, None, layer.weight.dtype.element_ty, WIDTH, BK)
    for start in range(0, OUTPUTS, BN):
        outputs = start + tl.arange(0, BN)
        d_update = update_gradient(grad, scale, None, at, outputs, OUTPUTS)
        if gate is not None:
            opening = sigmoid(normed_linear(x, norm, at, normed, gate, outputs, OUTPUTS, WIDTH, BK, PRECISION))
            update = normed_linear(product, product_norm, at, edges, layer, outputs, OUTPUTS, HIDDEN, BK, PRECISION)
            d_update *= opening
            store(d_gate, at, outputs, d_update * update * (1 - opening), OUTPUTS)
        store(d_layer, at, outputs, d_update, OUTPUTS)
