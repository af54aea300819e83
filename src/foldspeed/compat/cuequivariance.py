"""In place of `cuequivariance_torch`'s two triangle functions."""

import warnings
from typing import Any

import torch
from torch import Tensor

from foldspeed.ops import Affine, Ops, TriangleWeights, attention, rows_per_tile
from foldspeed.ops.arguments import turned

_MASKED = -1e9


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """q [B, rows, heads, Q, dim], k and v [B, rows, heads, K, dim], bias [B, 1, heads, Q, K], mask [B, rows, 1, 1, K].

    The mask is true for a key to attend to. B may be left out, but the result has it even then, as cuEquivariance's
    does. `return_aux` adds the logsumexp and the largest of each query's scores, in float32 and with no gradient.
    """
    q, k, v, bias = map(_five_axes, (q, k, v, bias))
    if mask is not None and (mask := _five_axes(mask).bool()).shape[-3:-1] != (1, 1):
        raise ValueError(f"The mask must be [B, rows, 1, 1, K], but has shape {list(mask.shape)}.")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    keys = None if mask is None else mask[..., 0, 0, :]
    out = attention(q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2), bias, keys, scale).transpose(-3, -2)
    return (out, *_of_the_scores(q, k, bias, mask, scale)) if return_aux else out


def _five_axes(x: Tensor) -> Tensor:
    return x[(None,) * (5 - x.ndim)]


@torch.no_grad()
def _of_the_scores(q: Tensor, k: Tensor, bias: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    total, largest = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
    step = rows_per_tile(q[:, :1, ..., 0].numel() * k.shape[-2], q.device)
    with torch.autocast(q.device.type, enabled=False):
        for rows in (slice(start, start + step) for start in range(0, q.shape[1], step)):
            scores = (q[:, rows].float() * scale) @ k[:, rows].float().mT + bias
            if mask is not None:
                scores.masked_fill_(~mask.expand(-1, q.shape[1], -1, -1, -1)[:, rows], _MASKED)
            total[:, rows], largest[:, rows] = scores.logsumexp(-1), scores.amax(-1)
    return total, largest


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: Any = None,
) -> Tensor:
    """The update to x [..., n, n, D], with no residual. The mask, [..., n, n], is that of the two operands.

    The `p_in` and `g_in` weights are [2 D, D], and the `p_out` and `g_out` ones [D, D]. One of these that is left out
    is drawn at random, with a warning. `precision` is accepted, but products follow `torch.autocast` and torch's own
    setting for float32.
    """
    if direction not in ("outgoing", "incoming"):
        raise ValueError(f"There is no direction {direction!r}. Choose outgoing or incoming.")
    width = x.shape[-1]

    def norm(weight: Tensor | None, bias: Tensor | None) -> Affine:
        return Affine(x.new_ones(width) if weight is None else weight, bias)

    def linear(name: str, weight: Tensor | None, bias: Tensor | None, outputs: int) -> Affine:
        if weight is None:
            warnings.warn(f"{name}_weight was not given, so it is drawn at random for this call.", stacklevel=3)
            weight = x.new_empty(outputs, width).normal_(std=width**-0.5)
        if weight.shape != (outputs, width):
            raise ValueError(f"{name}_weight has shape {list(weight.shape)}, but x needs {[outputs, width]}.")
        return Affine(weight, bias)

    both = linear("p_in", p_in_weight, p_in_bias, 2 * width), linear("g_in", g_in_weight, g_in_bias, 2 * width)
    left, right = ([layer.outputs(half) for layer in both] for half in (slice(width), slice(width, None)))
    if direction == "incoming":
        (x, mask), left, right = turned(x, mask), right, left
    after = linear("p_out", p_out_weight, p_out_bias, width), linear("g_out", g_out_weight, g_out_bias, width)
    first, second = norm(norm_in_weight, norm_in_bias), norm(norm_out_weight, norm_out_bias)
    weights = TriangleWeights(first, left[0], left[1], right[0], right[1], second, *after)
    update = Ops().triangle_multiplication(x, mask, weights, eps=eps)
    return update.transpose(-3, -2) if direction == "incoming" else update
