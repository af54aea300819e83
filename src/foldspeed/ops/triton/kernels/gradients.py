"""The gradients of a norm and of a linear layer. Each program writes its own share of a sum over tokens."""

import triton
import triton.language as tl

from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton.kernels.pieces import load, locate, standardise, store_update
from foldspeed.ops.triton.views import Tokens


@triton.jit(do_not_specialize=["rows", "n"])
def norm_backward(
    d_x: "Tokens | None",
    shares: "tl.tensor | None",
    grad: Tokens,
    x: Tokens,
    norm: Affine,
    addend: "Tokens | None",
    eps: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`shares` is [programs, 2, WIDTH], of the weight's gradient and the bias's."""
    at = locate(tl.program_id(0), rows, n, TOKENS)
    lanes = tl.arange(0, CHANNELS)
    standard, factor = standardise(load(x, at, lanes, WIDTH).to(tl.float32), lanes, eps, WIDTH)
    d_normed = load(grad, at, lanes, WIDTH).to(tl.float32)
    if shares is not None:
        own = shares + tl.program_id(0).to(tl.int64) * (2 * WIDTH) + lanes
        tl.store(own, tl.sum(tl.where(at[2][:, None], d_normed * standard, 0.0), 0), lanes < WIDTH)
        tl.store(own + WIDTH, tl.sum(d_normed, 0), lanes < WIDTH)
    if d_x is not None:
        d_standard = d_normed * tl.load(norm.weight + lanes, lanes < WIDTH, 0.0)[None, :]
        mean, along = tl.sum(d_standard, 1) / WIDTH, tl.sum(d_standard * standard, 1) / WIDTH
        d_values = (d_standard - mean[:, None] - standard * along[:, None]) * factor
        store_update(d_x, None, addend, at, lanes, d_values, WIDTH)


@triton.jit(do_not_specialize=["rows", "n", "splits"])
def weight_gradient(
    shares: tl.tensor,
    grad: Tokens,
    x: Tokens,
    rows: tl.tensor,
    n: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RUN: tl.constexpr,
    BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """`shares` is [splits, the weight's gradient and then the bias's]."""
    down: tl.constexpr = (OUTPUTS + BN - 1) // BN
    across: tl.constexpr = (INPUTS + BK - 1) // BK
    split, block = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    outputs, inputs = block // across * BN + tl.arange(0, BN), block % across * BK + tl.arange(0, BK)
    tiles = rows * tl.cdiv(n, BM)
    each = tl.cdiv(tiles, splits)
    total, sums = tl.zeros([BN, BK], tl.float32), tl.zeros([BN, 16], tl.float32)
    for tile in range(split * each, tl.minimum((split + 1) * each, tiles)):
        at = locate(tile, rows, n, BM)
        d_outputs = tl.trans(load(grad, at, outputs, OUTPUTS))
        total = tl.dot(d_outputs, load(x, at, inputs, INPUTS, RUN), total, input_precision=PRECISION)
        if BIAS:  # As a product, so that the tile need not pass through registers.
            sums = tl.dot(d_outputs, tl.full([BM, 16], 1.0, d_outputs.dtype), sums, input_precision=PRECISION)
    own = shares + split.to(tl.int64) * (OUTPUTS * (INPUTS + BIAS))
    inside = (outputs < OUTPUTS)[:, None] & (inputs < INPUTS)[None, :]
    tl.store(own + outputs[:, None] * INPUTS + inputs[None, :], total, inside)
    if BIAS:
        tl.store(own + OUTPUTS * INPUTS + outputs, tl.sum(sums, 1) / 16, (outputs < OUTPUTS) & (block % across == 0))
