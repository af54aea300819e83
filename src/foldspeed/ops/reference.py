"""The paper's equations under plain autograd: the truth that the other backends are tested against.

Matrix products run in `dtype`. Norms and softmax run in float32, or in float64 if that is `dtype`. The ops are
described in `dispatch`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.ops.arguments import (
    Affine,
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from foldspeed.ops.shards import Shards

MASKED = -1e30  # Finite, so that a fully masked row stays a number.


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _cast(layer: Affine, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)


def _norm(x: Tensor, layer: Affine, eps: float, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(x.to(_wide(dtype)), x.shape[-1:], *_cast(layer, _wide(dtype)), eps).to(dtype)


def _linear(x: Tensor, layer: Affine) -> Tensor:
    return F.linear(x, *_cast(layer, x.dtype))


def _gated(values: Tensor, x: Tensor, gate: Affine | None) -> Tensor:
    return values if gate is None else values * _linear(x, gate).sigmoid()


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[..., None].to(x.dtype)


def _finish(update: Tensor, x: Tensor, residual: Residual | None) -> Tensor:
    if residual is None:
        return update.to(x.dtype)
    if residual.scale is not None:
        update = update * residual.scale.detach()
    return (residual.base + update).to(residual.base.dtype)


def attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, dtype: torch.dtype
) -> Tensor:
    queries, keys, values = (x.to(dtype).transpose(-3, -2) for x in (q * scale, k, v))
    scores = (queries @ keys.mT).to(_wide(dtype))
    if bias is not None:
        scores = scores + bias.unsqueeze(-4)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask[..., None, None, :], MASKED)
    elif mask is not None:
        scores = (scores + mask[..., None, None, :]).clamp(min=MASKED)
    return (scores.softmax(-1).to(dtype) @ values).transpose(-3, -2).to(q.dtype)


def pair_bias(x: Tensor, w: PairBiasWeights, eps: float, dtype: torch.dtype) -> Tensor:
    return _linear(_norm(x, w.norm, eps, dtype), w.projection).movedim(-1, -3).to(x.dtype)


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
    y = _norm(x, w.norm, eps, dtype)
    q, k, v = (_linear(y, layer).unflatten(-1, (heads, -1)) for layer in (w.query, w.key, w.value))
    attended = attention(q, k, v, bias, None if mask is None else mask != 0, q.shape[-1] ** -0.5, dtype)
    return _finish(_linear(_gated(attended.flatten(-2), y, w.gate), w.output), x, residual)


def global_attention(
    x: Tensor,
    mask: Tensor | None,
    w: AttentionWeights,
    heads: int,
    residual: Residual | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    y = _norm(x, w.norm, eps, dtype)
    mask = (torch.ones_like(y[..., 0]) if mask is None else mask).to(_wide(dtype))
    mean = (y * mask[..., None]).sum(-2) / (mask.sum(-1, keepdim=True) + 1e-10)
    # The heads share their keys and values, so they are the queries of a single head.
    q = _linear(mean.to(dtype), w.query).unflatten(-1, (heads, 1, -1))
    k, v = _linear(y, w.key)[..., None, :], _linear(y, w.value)[..., None, :]
    attended = attention(q, k, v, None, mask != 0, q.shape[-1] ** -0.5, dtype).flatten(-3)
    attended = attended[..., None, :].expand(*y.shape[:-1], -1)
    return _finish(_linear(_gated(attended, y, w.gate), w.output), x, residual)


def triangle_operands(x: Tensor, mask: Tensor | None, w: TriangleWeights, eps: float, dtype: torch.dtype) -> Tensor:
    """[..., rows, n, c] -> [..., left and right channels, rows, n]."""
    y = _norm(x, w.norm, eps, dtype)
    sides = [_gated(_linear(y, w.left), y, w.left_gate), _gated(_linear(y, w.right), y, w.right_gate)]
    return torch.cat([_masked(side, mask).movedim(-1, -3) for side in sides], -3)


def triangle_product(operands: Tensor, shards: Shards) -> Tensor:
    left, right = operands.chunk(2, -3)
    return left @ shards.gather(right, -2, right.shape[-1]).mT


def triangle_output(
    x: Tensor, product: Tensor, w: TriangleWeights, residual: Residual | None, eps: float, dtype: torch.dtype
) -> Tensor:
    update = _linear(_norm(product.movedim(-3, -1), w.product_norm, eps, dtype), w.output)
    return _finish(_gated(update, _norm(x, w.norm, eps, dtype), w.gate), x, residual)


def triangle_multiplication(
    x: Tensor,
    mask: Tensor | None,
    w: TriangleWeights,
    shards: Shards,
    residual: Residual | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    product = triangle_product(triangle_operands(x, mask, w, eps, dtype), shards)
    return triangle_output(x, product, w, residual, eps, dtype)


def outer_operands(x: Tensor, mask: Tensor | None, w: OuterWeights, eps: float, dtype: torch.dtype) -> Tensor:
    y = _norm(x, w.norm, eps, dtype)
    return _masked(torch.cat([_linear(y, w.left), _linear(y, w.right)], -1), mask).mT.to(x.dtype)


def outer_product_mean(
    a: Tensor, b: Tensor, divisor: Tensor, output: Affine, residual: Residual | None, dtype: torch.dtype
) -> Tensor:
    outer = torch.einsum("...ips,...jqs->...ijpq", a.to(dtype), b.to(dtype))
    return _finish(_linear(outer.flatten(-2), output) / divisor[..., None], a, residual)


def transition(x: Tensor, w: TransitionWeights, residual: Residual | None, eps: float, dtype: torch.dtype) -> Tensor:
    y = _norm(x, w.norm, eps, dtype)
    hidden = _linear(y, w.expand)
    hidden = hidden.relu() if w.swish is None else hidden * F.silu(_linear(y, w.swish))
    return _finish(_linear(hidden, w.contract), x, residual)
