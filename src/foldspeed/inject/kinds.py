"""The layers that folding models have in common, on our ops. What differs between hosts is an argument."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foldspeed.inject.rules import Kind, Parts
from foldspeed.ops import (
    Affine,
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
    rows_per_tile,
)
from foldspeed.ops.arguments import turned
from foldspeed.ops.precision import compute_dtype
from foldspeed.ops.reference import MASKED

_B, _S, _N = 2, 3, 5  # The batch, the sequences and the residues of a check.


def _bias(p: Parts, pair: Tensor, norm: str = "pair_norm") -> Tensor:
    return p.ops.pair_bias(pair, PairBiasWeights(p[norm], p["bias"]), p.eps(norm))


def _attention_weights(p: Parts) -> AttentionWeights:
    return AttentionWeights(p["norm"], p["query"], p["key"], p["value"], p.get("gate"), p["output"])


def _normed(x: Tensor, layer: Affine, eps: float) -> Tensor:
    weight, bias = layer
    wide = torch.promote_types(x.dtype, torch.float32)
    return F.layer_norm(x.to(wide), weight.shape, weight.to(wide), None if bias is None else bias.to(wide), eps).to(x)


def _linear(x: Tensor, layer: Affine) -> Tensor:
    """Hosts let a bfloat16 input meet float32 weights."""
    weight, bias = layer
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _triangle_attention(p: Parts, pair: Tensor, mask: Tensor | None, starting: bool, turns_bias: bool) -> Tensor:
    if not starting:
        pair, mask = turned(pair, mask)
    bias = _bias(p, pair, "norm")
    weights, heads = _attention_weights(p), bias.shape[-3]
    update = p.ops.gated_attention(pair, mask, bias.mT if turns_bias else bias, weights, heads, eps=p.eps())
    return update if starting else update.transpose(-3, -2)


def _msa_attention(p: Parts, msa: Tensor, pair: Tensor | None, mask: Tensor | None, heads: int) -> Tensor:
    bias = None if p.get("bias") is None else _bias(p, pair)  # type: ignore[arg-type]
    return p.ops.gated_attention(msa, mask, bias, _attention_weights(p), heads, eps=p.eps())


def _global_attention(p: Parts, msa: Tensor, mask: Tensor | None, heads: int) -> Tensor:
    return p.ops.global_attention(*turned(msa, mask), _attention_weights(p), heads, eps=p.eps()).transpose(-3, -2)


def _triangle_multiplication(p: Parts, pair: Tensor, mask: Tensor | None, outgoing: bool, adds: bool = False) -> Tensor:
    left, right = (p["left"], p["left_gate"]), (p["right"], p["right_gate"])
    if not outgoing:
        (pair, mask), left, right = turned(pair, mask), right, left
    weights = TriangleWeights(p["norm"], *left, *right, p["product_norm"], p["output"], p["gate"])
    residual = Residual(pair, inplace=True) if adds else None
    if compute_dtype(pair) == torch.float16:  # The sum over a long chain can overflow, so the hosts widen it too.
        with torch.autocast(pair.device.type, enabled=False):
            out = p.ops.triangle_multiplication(pair.float(), mask, weights, eps=p.eps()).to(pair.dtype)
        out = pair + out if adds else out
    else:
        out = p.ops.triangle_multiplication(pair, mask, weights, residual=residual, eps=p.eps())
    if adds and not out.requires_grad:  # OpenFold's template stack reads the input again, and not the result.
        out = pair.copy_(out)
    return out if outgoing else out.transpose(-3, -2)


def _transition(p: Parts, x: Tensor, mask: Tensor | None = None, adds: bool = False) -> Tensor:
    weights, dropout = TransitionWeights(p["norm"], p["expand"], p.get("swish"), p["contract"]), None
    if "dropout" in p.rule.places and (child := p.rule.child(p.layer, "dropout")).training and getattr(child, "p", 1):
        dropout = child
    tokens = x if x.ndim > 3 else x.reshape(-1, 1, x.shape[-1])  # Work is shared out by rows.
    if adds and dropout is None:
        return p.ops.transition(tokens, weights, Residual(tokens), p.eps()).view(x.shape)
    update = p.ops.transition(tokens, weights, eps=p.eps())
    update = update if x.ndim > 3 else update.view(*x.shape[:-1], -1)
    if mask is not None:
        update = update * mask[..., None].to(update.dtype) if update.requires_grad else update.mul_(mask[..., None])
    # Dropout is drawn in the order of memory, which in the host is that of the indices.
    return update if dropout is None else x + dropout(update.contiguous())


def _outer_product_mean(
    p: Parts,
    msa: Tensor,
    mask: Tensor | None,
    eps: float | None = None,
    divides_first: bool = False,
    is_turned: bool = False,
) -> Tensor:
    """The divisor is the count plus `eps`, or with none, at least 1."""
    columns, mask = (msa, mask) if is_turned else turned(msa, mask)
    mask = torch.ones_like(columns[..., 0], dtype=torch.float32) if mask is None else mask.float()
    with torch.autocast(mask.device.type, enabled=False):  # bfloat16 counts only to 256.
        count = (mask @ mask.mT).clamp(min=1 if eps is None else 0)
    a, b = p.ops.outer_operands(columns, mask, OuterWeights(p["norm"], p["left"], p["right"]), p.eps())
    weight, bias = p["output"]
    if divides_first and bias is not None:
        return p.ops.outer_product_mean(a, b, count, Affine(weight), eps=eps or 0).add_(bias)
    return p.ops.outer_product_mean(a, b, count, Affine(weight, bias), eps=eps or 0)


def _pair_weighted_averaging(
    p: Parts, msa: Tensor, pair: Tensor, mask: Tensor | None = None, inf: float | None = None, is_turned: bool = False
) -> Tensor:
    """All sequences share one softmax, so after it the layer is matrix products. Those go a band of them at a time."""
    scores = _bias(p, pair)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if mask is not None:
        off = 1 - mask[..., None, :, :].to(scores.dtype)
        scores = scores - inf * off if inf else scores.masked_fill(off != 0, MASKED)
    weights, columns = scores.softmax(-1).to(msa.dtype), msa if is_turned else msa.transpose(-3, -2)
    heads, n = weights.shape[-3:-1]
    norm, value, gate, output, eps = p["norm"], p["value"], p["gate"], p["output"], p.eps()  # Not again in backward.

    def band(x: Tensor, weights: Tensor) -> Tensor:
        x = _normed(x, norm, eps)
        values = _linear(x, value).unflatten(-1, (heads, -1)).movedim(-2, -4)
        averaged = (weights @ values.flatten(-2)).unflatten(-1, values.shape[-2:]).movedim(-4, -2)
        gated = _linear(x, gate).sigmoid().unflatten(-1, (heads, -1)) * averaged
        out = _linear(gated.flatten(-2), output)
        return out if is_turned else out.transpose(-3, -2)

    step = max(16, rows_per_tile(columns.shape[:-3].numel() * n * p.width("output"), msa.device))
    bands, axis = columns.split(step, -2), -2 if is_turned else -3
    if not torch.is_grad_enabled():
        return torch.cat([band(x, weights) for x in bands], axis)
    return torch.cat([checkpoint(band, x, weights, use_reentrant=False, preserve_rng_state=False) for x in bands], axis)


def _attention_with_pair_bias(
    p: Parts, single: Tensor, pair: Tensor, mask: Tensor | None = None, keys: Tensor | None = None, copies: int = 1
) -> Tensor:
    """The hosts take this softmax in float32, whatever the rest is in."""
    bias, x = _bias(p, pair), single if p.get("norm") is None else _normed(single, p["norm"], p.eps())
    bias = bias if copies == 1 else bias.repeat_interleave(copies, 0)
    keys, wide = x if keys is None else keys, torch.promote_types(x.dtype, torch.float32)
    q, k, v = (
        _linear(y, p[role]).unflatten(-1, (bias.shape[-3], -1)).unsqueeze(-4).to(wide)
        for y, role in ((x, "query"), (keys, "key"), (keys, "value"))
    )
    with torch.autocast(x.device.type, enabled=False):
        attended = p.ops.attention(q, k, v, bias.unsqueeze(-4), None if mask is None else mask[..., None, :] != 0)
    out, gate = attended.squeeze(-4).flatten(-2).to(x.dtype), p.get("gate")
    return _linear(out if gate is None else out * _linear(x, gate).sigmoid(), p["output"])


def _pair_bias(p: Parts, pair: Tensor) -> Tensor:
    return _bias(p, pair).movedim(-3, -1)


def _of_pair(p: Parts) -> dict[str, Any]:
    return {"pair": (_B, _N, _N, p.width("norm" if "norm" in p.rule.places else "pair_norm")), "mask": (_B, _N, _N)}


def _of_msa(p: Parts) -> dict[str, Any]:
    tokens = (_B, _N, _S) if p.rule.settings.get("is_turned") else (_B, _S, _N)
    pair = {} if p.get("bias") is None else {"pair": (_B, _N, _N, p.width("pair_norm"))}
    return {"msa": (*tokens, p.width()), "mask": tokens} | pair


def _of_single(p: Parts) -> dict[str, Any]:
    single = (_B, _N, p.width("query"))
    return {"single": single, "keys": single, "pair": (_B, _N, _N, p.width("pair_norm")), "mask": (_B, _N)}


TRIANGLE_ATTENTION = Kind("triangle attention", _triangle_attention, _of_pair)
TRIANGLE_MULTIPLICATION = Kind("triangle multiplication", _triangle_multiplication, _of_pair)
MSA_ATTENTION = Kind("MSA attention", _msa_attention, _of_msa)
GLOBAL_ATTENTION = Kind("global attention", _global_attention, _of_msa)
OUTER_PRODUCT_MEAN = Kind("outer product mean", _outer_product_mean, _of_msa)
AVERAGING = Kind("pair-weighted averaging", _pair_weighted_averaging, lambda p: _of_msa(p) | {"mask": (_B, _N, _N)})
BIASED_ATTENTION = Kind("attention with pair bias", _attention_with_pair_bias, _of_single)
PAIR_BIAS = Kind("pair bias", _pair_bias, _of_pair)
TRANSITION = Kind("transition", _transition, lambda p: {"x": (_B, _S, _N, p.width()), "mask": (_B, _S, _N)})
