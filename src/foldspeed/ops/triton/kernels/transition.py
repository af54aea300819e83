"""The two-layer perceptron. Going forward, its hidden layer never leaves the registers."""

import triton
import triton.language as tl

from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton.kernels.pieces import (
    copy_update_gradient,
    input_gradient,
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


@triton.jit(do_not_specialize=["rows", "n"])
def transition(
    out: Tokens,
    x: Tokens,
    norm: Affine,
    expand: Affine,
    swish: "Affine | None",
    contract: Affine,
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
    """A program writes SPAN outputs. If those are all, `out` may be `x`."""
    blocks: tl.constexpr = (OUTPUTS + SPAN - 1) // SPAN
    at = locate(tl.program_id(0) // blocks, rows, n, BM)
    outputs = tl.program_id(0) % blocks * SPAN + tl.arange(0, SPAN)
    normed = normalise(x, norm, eps, at, None, expand.weight.dtype.element_ty, WIDTH, BK)
    total = tl.zeros([BM, SPAN], tl.float32)
    for start in range(0, HIDDEN, BN):
        units = start + tl.arange(0, BN)
        hidden = normed_linear(x, norm, at, normed, expand, units, HIDDEN, WIDTH, BK, PRECISION)
        if swish is None:
            hidden = tl.maximum(hidden, 0.0, tl.PropagateNan.ALL)
        else:
            other = normed_linear(x, norm, at, normed, swish, units, HIDDEN, WIDTH, BK, PRECISION)
            hidden *= other * sigmoid(other)
        weight = load_weight(contract, outputs[None, :], units[:, None], OUTPUTS, HIDDEN)
        total = tl.dot(hidden.to(weight.dtype), weight, total, input_precision=PRECISION)
    tl.debug_barrier()  # No thread is still reading `x`.
    store_update(out, scale, addend, at, outputs, plus_bias(total, contract, outputs, OUTPUTS), OUTPUTS)


@triton.jit(do_not_specialize=["rows", "n"])
def transition_backward(
    d_expand: Tokens,
    d_swish: "Tokens | None",
    d_contract: Tokens,
    hidden_copy: Tokens,
    normed_copy: Tokens,
    grad: Tokens,
    x: Tokens,
    norm: Affine,
    expand: Affine,
    swish: "Affine | None",
    contract: Affine,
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
    """What each of the layers takes, and the gradient of what it gives."""
    at = locate(tl.program_id(0), rows, n, BM)
    normed = normalise(x, norm, eps, at, normed_copy, expand.weight.dtype.element_ty, WIDTH, BK)
    held = copy_update_gradient(grad, scale, None, at, d_contract, OUTPUTS, BK)
    for start in range(0, HIDDEN, BN):
        units = start + tl.arange(0, BN)
        hidden = normed_linear(x, norm, at, normed, expand, units, HIDDEN, WIDTH, BK, PRECISION)
        d_hidden = input_gradient(grad, scale, None, at, held, contract, units, HIDDEN, OUTPUTS, BK, PRECISION)
        if swish is None:
            d_hidden = tl.where(hidden <= 0, 0.0, d_hidden)
            hidden = tl.maximum(hidden, 0.0, tl.PropagateNan.ALL)
        else:
            other = normed_linear(x, norm, at, normed, swish, units, HIDDEN, WIDTH, BK, PRECISION)
            opening = sigmoid(other)
            store(d_swish, at, units, d_hidden * hidden * opening * (1 + other * (1 - opening)), HIDDEN)
            d_hidden *= other * opening
            hidden *= other * opening
        store(hidden_copy, at, units, hidden, HIDDEN)
        store(d_expand, at, units, d_hidden, HIDDEN)
