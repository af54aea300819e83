"""The reference equations a few rows at a time, recomputed in backward: bounded memory on any device."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foldspeed.ops import reference
from foldspeed.ops.arguments import (
    Affine,
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
    may_overwrite,
)
from foldspeed.ops.shards import Shards, channel_groups

# Elements in a tile's largest temporary. A CPU wants it in cache; an accelerator wants few launches.
CPU_TILE = 2**21
DEVICE_TILE = 2**26

_Weights = TypeVar("_Weights", PairBiasWeights, AttentionWeights, TriangleWeights, OuterWeights, TransitionWeights)


def rows_per_tile(per_row: int, device: torch.device) -> int:
    """How many rows to take at a time, if each needs so many elements in a temporary."""
    return max(1, (CPU_TILE if device.type == "cpu" else DEVICE_TILE) // max(1, per_row))


def _recomputed(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Pass activations as arguments. One that `function` captures stays alive even where its block is recomputed."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _shared(x: Tensor) -> Tensor:
    """A tensor that every tile reads, in a dtype that can take the sum of all their gradients."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.requires_grad and torch.is_grad_enabled() else x


def _shared_layer(layer: Affine) -> Affine:
    return Affine(_shared(layer.weight), None if layer.bias is None else _shared(layer.bias))


def _shared_weights(weights: _Weights) -> _Weights:
    layers: list[Any] = [None if layer is None else _shared_layer(layer) for layer in weights]
    return type(weights)(*layers)


def _by_rows(
    function: Callable[..., Tensor],
    inputs: Sequence[tuple[Tensor | None, int]],
    per_row: int,
    residual: Residual | None = None,
    out_dim: int = -3,
    whole: Sequence[Tensor | None] = (),
) -> Tensor:
    """Join `function(*whole, *some rows of each input, their residual)` over all rows.

    Each input comes with the axis of its rows. `per_row` counts the elements that one row needs in a temporary.
    """
    first, dim = inputs[0]
    assert first is not None
    rows, step = first.shape[dim], rows_per_tile(per_row * prod(first.shape[:dim]), first.device)
    count = max(1, -(-rows // step))

    base, scale = (None, None) if residual is None else (residual.base, residual.scale)
    if base is not None and scale is not None:
        scale = scale.expand_as(base)
    pieces = [[None] * count if x is None else x.split(step, axis) for x, axis in (*inputs, (base, -3), (scale, -3))]

    def tile(*parts: Tensor | None) -> Tensor:
        return function(*parts[:-2], None if parts[-2] is None else Residual(parts[-2], parts[-1]))

    tiles = [(*whole, *parts) for parts in zip(*pieces, strict=True)]
    if torch.is_grad_enabled():
        results = [_recomputed(tile, *parts) for parts in tiles]
        return results[0] if count == 1 else torch.cat(results, out_dim)
    out = base if may_overwrite(residual) else None
    for i, parts in enumerate(tiles):
        result = tile(*parts)
        if out is None:
            out = result.new_empty(*result.shape[:out_dim], rows, *result.shape[out_dim:][1:])
        out.narrow(out_dim, i * step, result.shape[out_dim]).copy_(result)
    assert out is not None
    return out


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor:
    (queries, heads, width), bias = q.shape[-3:], None if bias is None else _shared(bias)
    return _by_rows(
        lambda bias, q, k, v, mask, _: reference.attention(q, k, v, bias, mask, scale, dtype),
        [(q, -4), (k, -4), (v, -4), (mask, -2)],
        heads * max(queries, width) * max(k.shape[-3], width),
        out_dim=-4,
        whole=[bias],
    )


def pair_bias(x: Tensor, w: PairBiasWeights, eps: float, dtype: torch.dtype) -> Tensor:
    w = _shared_weights(w)
    return _by_rows(lambda x, _: reference.pair_bias(x, w, eps, dtype), [(x, -3)], prod(x.shape[-2:]), out_dim=-2)


def gated_attention(
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    w: AttentionWeights,
    heads: int,
    residual: Residual | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    w = _shared_weights(w)
    bias = None if bias is None else _shared(bias)
    return _by_rows(
        lambda bias, x, mask, residual: reference.gated_attention(x, mask, bias, w, heads, residual, eps, dtype),
        [(x, -3), (mask, -2)],
        x.shape[-2] * max(heads * x.shape[-2], x.shape[-1]),
        residual,
        whole=[bias],
    )


def global_attention(
    x: Tensor,
    mask: Tensor | None,
    w: AttentionWeights,
    heads: int,
    residual: Residual | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    w = _shared_weights(w)
    return _by_rows(
        lambda x, mask, residual: reference.global_attention(x, mask, w, heads, residual, eps, dtype),
        [(x, -3), (mask, -2)],
        prod(x.shape[-2:]),
        residual,
    )


def triangle_multiplication(
    x: Tensor,
    mask: Tensor | None,
    w: TriangleWeights,
    shards: Shards,
    residual: Residual | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    w = _shared_weights(w)
    n, width = x.shape[-2], w.left.weight.shape[0]
    per_row = n * max(2 * width, x.shape[-1])

    def some_channels(x: Tensor, part: slice) -> Tensor:
        some = w.channels(part)
        operands = _by_rows(
            lambda x, mask, _: reference.triangle_operands(x, mask, some, eps, dtype),
            [(x, -3), (mask, -2)],
            per_row,
            out_dim=-2,
        )
        return reference.triangle_product(operands, shards)

    def whole(x: Tensor, base: Tensor | None = None, scale: Tensor | None = None, inplace: bool = False) -> Tensor:
        product = torch.cat(
            [some_channels(x, part) for part in channel_groups(width, n, dtype.itemsize, shards.size)], -3
        )
        return _by_rows(
            lambda x, product, residual: reference.triangle_output(x, product, w, residual, eps, dtype),
            [(x, -3), (product, -2)],
            per_row,
            None if base is None else Residual(base, scale, inplace),
        )

    return _recomputed(whole, x, *residual or ())


def outer_operands(x: Tensor, mask: Tensor | None, w: OuterWeights, eps: float, dtype: torch.dtype) -> Tensor:
    w = _shared_weights(w)
    return _by_rows(
        lambda x, mask, _: reference.outer_operands(x, mask, w, eps, dtype), [(x, -3), (mask, -2)], prod(x.shape[-2:])
    )


def outer_product_mean(
    a: Tensor, b: Tensor, divisor: Tensor, output: Affine, residual: Residual | None, dtype: torch.dtype
) -> Tensor:
    b, output = _shared(b).contiguous(), _shared_layer(output)  # Or each tile copies b.
    return _by_rows(
        lambda b, a, divisor, residual: reference.outer_product_mean(a, b, divisor, output, residual, dtype),
        [(a, -3), (divisor, -2)],
        b.shape[-3] * output.weight.shape[1],
        residual,
        whole=[b],
    )


def transition(x: Tensor, w: TransitionWeights, residual: Residual | None, eps: float, dtype: torch.dtype) -> Tensor:
    w = _shared_weights(w)
    return _by_rows(
        lambda x, residual: reference.transition(x, w, residual, eps, dtype),
        [(x, -3)],
        x.shape[-2] * w.expand.weight.shape[0],
        residual,
    )
