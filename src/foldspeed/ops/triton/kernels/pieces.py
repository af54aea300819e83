"""What the kernels that take tokens one by one are made of. A tile, `at`, is some tokens of one row.

A tile that is no wider than BK is read once and held. A wider one is read BK channels at a time for each product.
"""

import triton
import triton.language as tl

from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton.views import Tokens

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate(tile: tl.tensor, rows: tl.tensor, n: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """-> the row, the columns, and which of those tokens exist."""
    per_row = tl.cdiv(n, BM)
    row = tile // per_row
    columns = (tile - row * per_row) * BM + tl.arange(0, BM)
    return row.to(tl.int64), columns, (columns < n) & (row < rows)


@triton.jit
def _addressed(x: Tokens, at: tl.tuple, channels: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """With a RUN above 1, that many channels lie side by side, and the channel's stride is from run to run."""
    row, columns, live = at
    across = (channels // RUN).to(tl.int64) * x.channel
    if RUN > 1:
        across += channels % RUN
    if len(x) == 5:  # Planes.
        live = columns < x.length
    pointers = x.data + row * x.row + columns.to(tl.int64)[:, None] * x.column + across[None, :]
    return pointers, live[:, None] & (channels < WIDTH)[None, :]


@triton.jit
def load(x: Tokens, at: tl.tuple, channels: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr = 1) -> tl.tensor:
    pointers, inside = _addressed(x, at, channels, WIDTH, RUN)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(
    x: Tokens, at: tl.tuple, channels: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr = 1
) -> None:
    pointers, inside = _addressed(x, at, channels, WIDTH, RUN)
    if len(x) == 5:  # Planes.
        values = tl.where(at[2][:, None], values, 0.0)
    tl.store(pointers, values.to(x.data.dtype.element_ty), inside)


@triton.jit
def load_per_token(x: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, at: tl.tuple) -> tl.tensor:
    """-> [BM, 1]."""
    row, columns, live = at
    return tl.load(x + row * row_stride + columns.to(tl.int64) * column_stride, live, 1.0)[:, None]


@triton.jit
def load_weight(
    layer: Affine, outputs: tl.tensor, inputs: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """The two indices broadcast, which decides the way up."""
    return tl.load(layer.weight + (outputs * INPUTS + inputs), (outputs < OUTPUTS) & (inputs < INPUTS), 0.0)


@triton.jit
def plus_bias(values: tl.tensor, layer: Affine, outputs: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    if len(layer) == 2:
        values += tl.load(layer.bias + outputs, outputs < OUTPUTS, 0.0)[None, :]
    return values


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))  # Five instructions, where a division and `exp` make it twelve.
    return root * root


@triton.jit
def standardise(values: tl.tensor, channels: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Whole tokens -> the same with mean 0 and variance 1, and the factor that made them so."""
    centred = tl.where((channels < WIDTH)[None, :], values - (tl.sum(values, 1) / WIDTH)[:, None], 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)[:, None]
    return centred * factor, factor


@triton.jit
def _affine(values: tl.tensor, norm: Affine, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return plus_bias(values * tl.load(norm.weight + channels, channels < WIDTH, 0.0)[None, :], norm, channels, WIDTH)


@triton.jit
def _normed_again(
    x: Tokens, norm: Affine, at: tl.tuple, normed: tl.tuple, channels: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    mean, factor = normed
    return _affine((load(x, at, channels, WIDTH).to(tl.float32) - mean) * factor, norm, channels, WIDTH)


@triton.jit
def normalise(
    x: Tokens,
    norm: Affine,
    eps: tl.tensor,
    at: tl.tuple,
    copy: "Tokens | None",
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
) -> "tl.tensor | tl.tuple":
    """-> what `normed_linear` needs: the normed tile, or else its mean and factor. `copy` gets the normed tile."""
    lanes = tl.arange(0, BK)
    if WIDTH <= BK:
        standard, _ = standardise(load(x, at, lanes, WIDTH).to(tl.float32), lanes, eps, WIDTH)
        normed = _affine(standard, norm, lanes, WIDTH).to(DTYPE)
        if copy is not None:
            store(copy, at, lanes, normed, WIDTH)
    else:
        total = tl.zeros([at[1].shape[0], BK], tl.float32)
        for start in range(0, WIDTH, BK):
            total += load(x, at, start + lanes, WIDTH).to(tl.float32)
        mean = (tl.sum(total, 1) / WIDTH)[:, None]
        total = tl.zeros_like(total)
        for start in range(0, WIDTH, BK):
            centred = load(x, at, start + lanes, WIDTH).to(tl.float32) - mean
            total += tl.where((start + lanes < WIDTH)[None, :], centred * centred, 0.0)
        normed = mean, tl.rsqrt(tl.sum(total, 1) / WIDTH + eps)[:, None]
        if copy is not None:
            for start in range(0, WIDTH, BK):
                store(copy, at, start + lanes, _normed_again(x, norm, at, normed, start + lanes, WIDTH), WIDTH)
    return normed


@triton.jit
def normed_linear(
    x: Tokens,
    norm: Affine,
    at: tl.tuple,
    normed: "tl.tensor | tl.tuple",
    layer: Affine,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Some outputs of layer(norm(x))."""
    lanes = tl.arange(0, BK)
    if WIDTH <= BK:
        weight = load_weight(layer, outputs[None, :], lanes[:, None], OUTPUTS, WIDTH)
        total = tl.dot(normed, weight, input_precision=PRECISION)
    else:
        total = tl.zeros([at[1].shape[0], outputs.shape[0]], tl.float32)
        for start in range(0, WIDTH, BK):
            weight = load_weight(layer, outputs[None, :], (start + lanes)[:, None], OUTPUTS, WIDTH)
            part = _normed_again(x, norm, at, normed, start + lanes, WIDTH).to(weight.dtype)
            total = tl.dot(part, weight, total, input_precision=PRECISION)
    return plus_bias(total, layer, outputs, OUTPUTS)


@triton.jit
def store_update(
    out: Tokens,
    scale: "Tokens | None",
    addend: "Tokens | None",
    at: tl.tuple,
    channels: tl.tensor,
    update: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if scale is not None:
        update *= load(scale, at, channels, WIDTH)
    if addend is not None:
        update += load(addend, at, channels, WIDTH).to(tl.float32)
    store(out, at, channels, update, WIDTH)


@triton.jit
def update_gradient(
    grad: Tokens,
    scale: "Tokens | None",
    divisor: "tl.tensor | None",
    at: tl.tuple,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The adjoint of `store_update`, and of a division before it."""
    values = load(grad, at, channels, WIDTH).to(tl.float32)
    if scale is not None:
        values *= load(scale, at, channels, WIDTH)
    if divisor is not None:
        values *= 1 / divisor
    return values


@triton.jit
def copy_update_gradient(
    grad: Tokens,
    scale: "Tokens | None",
    divisor: "tl.tensor | None",
    at: tl.tuple,
    copy: Tokens,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """-> the first BK channels of it."""
    lanes = tl.arange(0, BK)
    held = update_gradient(grad, scale, divisor, at, lanes, WIDTH).to(copy.data.dtype.element_ty)
    store(copy, at, lanes, held, WIDTH)
    for start in range(BK, WIDTH, BK):
        store(copy, at, start + lanes, update_gradient(grad, scale, divisor, at, start + lanes, WIDTH), WIDTH)
    return held


@triton.jit
def input_gradient(
    grad: Tokens,
    scale: "Tokens | None",
    divisor: "tl.tensor | None",
    at: tl.tuple,
    held: tl.tensor,
    layer: Affine,
    inputs: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The gradient of some inputs of the layer that made the update."""
    lanes = tl.arange(0, BK)
    if WIDTH <= BK:
        weight = load_weight(layer, lanes[:, None], inputs[None, :], WIDTH, INPUTS)
        total = tl.dot(held, weight, input_precision=PRECISION)
    else:
        total = tl.zeros([held.shape[0], inputs.shape[0]], tl.float32)
        for start in range(0, WIDTH, BK):
            weight = load_weight(layer, (start + lanes)[:, None], inputs[None, :], WIDTH, INPUTS)
            part = update_gradient(grad, scale, divisor, at, start + lanes, WIDTH).to(weight.dtype)
            total = tl.dot(part, weight, total, input_precision=PRECISION)
    return total
