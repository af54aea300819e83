"""The ops as layers call them: each checks its arguments, settles the precision and hands over to a backend."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foldspeed.ops import reference, tiled
from foldspeed.ops.arguments import (
    Affine,
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
    is_plain,
    may_overwrite,
)
from foldspeed.ops.backends import check_name, choose
from foldspeed.ops.fused import Fused
from foldspeed.ops.native import library
from foldspeed.ops.precision import compute_dtype
from foldspeed.ops.shards import WHOLE, Shards
from foldspeed.ops.triton import cards

_MOST_SUMMED_IN_FLOAT16 = 64
_MODULES = {
    "native": Fused("native", tuple(library.DTYPES)),
    "triton": Fused("triton", cards.DTYPES),
    "tiled": tiled,
    "reference": reference,
}


def _backend_name(
    backend: str, op: str, training: bool, device: torch.device, stored: torch.dtype, computed: torch.dtype
) -> str:
    return choose(backend, device, stored, computed, op=op, training=training).backend


# As `torch.compiler.assume_constant_result` does, but without importing the compiler, which takes seconds.
_backend_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _refuse_dtensors(tensors: Iterable[Tensor]) -> None:
    # No DTensor can exist until its module has been imported, which is slow.
    if torch.compiler.is_compiling() or (module := sys.modules.get("torch.distributed.tensor")) is None:
        return
    if any(isinstance(tensor, module.DTensor) for tensor in tensors):
        raise TypeError("A fused op was given a DTensor. Its weights must be whole: leave this layer out of the plan.")


def _fit(tensor: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    """The tensor, broadcast to `shape`."""
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"The {name} has shape {list(tensor.shape)}, which does not fit {list(shape)}.")
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _token_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    return None if mask is None else _fit(mask.detach(), x.shape[:-1], "mask")


def _checked(residual: Residual | None, tokens: Sequence[int], *read: Tensor | None) -> Residual | None:
    """`tokens` is the shape of the update but for its channels, and `read` is what the op reads while it writes."""
    if residual is None:
        return None
    if residual.base.shape[:-1] != tuple(tokens):
        raise ValueError(
            f"The residual has shape {list(residual.base.shape)}, but the update has {list(tokens)} tokens."
        )
    if may_overwrite(residual) and not all(_is_apart(x, residual.base) for x in (*read, residual.scale)):
        return residual._replace(inplace=False)
    return residual


def _check_operands(weights: TriangleWeights) -> None:
    """Backends take these a group of channels at a time, and would not see that one has too many."""
    shape = weights.left.weight.shape
    for name in ("left", "left_gate", "right", "right_gate"):
        for x, wanted in zip(getattr(weights, name) or (), (shape, shape[:1]), strict=False):
            if x is not None and x.shape != wanted:
                shapes = f"{name} has a tensor of {list(x.shape)} in place of {list(wanted)}"
                raise ValueError(f"The layers of the two operands must have one shape, but {shapes}.")


def _is_apart(x: Tensor | None, base: Tensor) -> bool:
    """An op reads each token before it writes that token, so the base itself is safe. Another view of it is not."""
    return x is None or x is base or (is_plain(x) and x.untyped_storage() is not base.untyped_storage())


@dataclass(frozen=True)
class Ops:
    """Every op, on one backend.

    An input `x` is [..., rows, n, channels] with any strides, and a mask is [..., rows, n] of 0 and 1. An op returns
    a fresh tensor of its input's dtype: the update, or with a `residual` the sum. Precision follows `torch.autocast`.
    """

    backend: str = "auto"

    def __post_init__(self) -> None:
        check_name(self.backend)

    def _pick(self, op: str, x: Tensor, weights: Iterable[Affine | None] = ()) -> tuple[Any, torch.dtype]:
        _refuse_dtensors([x, *(layer.weight for layer in weights if layer is not None)])
        if x.ndim < 3 or not x.is_floating_point():
            raise ValueError(f"Expected floats of shape [..., rows, n, channels], but got {x.dtype} {list(x.shape)}.")
        dtype = compute_dtype(x)
        return _MODULES[_backend_name(self.backend, op, torch.is_grad_enabled(), x.device, x.dtype, dtype)], dtype

    def pair_bias(self, x: Tensor, weights: PairBiasWeights, eps: float = 1e-5) -> Tensor:
        """norm -> one value per head, as [..., heads, rows, n]."""
        module, dtype = self._pick("pair_bias", x, weights)
        return module.pair_bias(x, weights, eps, dtype)

    def gated_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        weights: AttentionWeights,
        heads: int,
        residual: Residual | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Self-attention within each row. All rows share the bias, [..., heads, n, n]."""
        module, dtype = self._pick("gated_attention", x, weights)
        if bias is not None:
            bias = _fit(bias, (*x.shape[:-3], heads, x.shape[-2], x.shape[-2]), "bias")
        residual = _checked(residual, x.shape[:-1], x, mask, bias)
        return module.gated_attention(x, _token_mask(mask, x), bias, weights, heads, residual, eps, dtype)

    def global_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: AttentionWeights,
        heads: int,
        residual: Residual | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """Attention within each row, whose only query is the row's mean."""
        module, dtype = self._pick("global_attention", x, weights)
        residual = _checked(residual, x.shape[:-1], x, mask)
        return module.global_attention(x, _token_mask(mask, x), weights, heads, residual, eps, dtype)

    def triangle_multiplication(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: TriangleWeights,
        shards: Shards = WHOLE,
        residual: Residual | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        """The update from sum over k of left[i, k] right[j, k]. The rows of all shards together are n.

        For incoming edges, transpose the pair.
        """
        module, dtype = self._pick("triangle_multiplication", x, weights)
        if shards.size == 1 and x.shape[-3] != x.shape[-2]:
            raise ValueError(f"A whole pair is square, but this one has shape {list(x.shape)}. Pass its `shards`.")
        _check_operands(weights)
        residual = _checked(residual, x.shape[:-1], x, mask)
        return module.triangle_multiplication(x, _token_mask(mask, x), weights, shards, residual, eps, dtype)

    def outer_operands(
        self, x: Tensor, mask: Tensor | None, weights: OuterWeights, eps: float = 1e-5
    ) -> tuple[Tensor, Tensor]:
        """norm -> two masked projections: [..., residues, sequences, c] -> each [..., residues, width, sequences]."""
        module, dtype = self._pick("outer_operands", x, weights)
        both = module.outer_operands(x, _token_mask(mask, x), weights, eps, dtype)
        width = weights.left.weight.shape[0]
        return both[..., :width, :], both[..., width:, :]

    def outer_product_mean(
        self, a: Tensor, b: Tensor, count: Tensor, output: Affine, residual: Residual | None = None, eps: float = 1e-3
    ) -> Tensor:
        """output(sum over sequences of a[i] x b[j]) / (count[i, j] + eps), as [..., i, j, c]."""
        module, dtype = self._pick("outer_product_mean", a, [output])
        if a.shape[:-3] != b.shape[:-3]:
            raise ValueError(f"The operands must have one batch, but have shapes {list(a.shape)} and {list(b.shape)}.")
        residual = _checked(residual, (*a.shape[:-2], b.shape[-3]), a, b)
        divisor = count.detach().to(torch.promote_types(dtype, torch.float32)) + eps
        divisor = _fit(divisor, (*a.shape[:-2], b.shape[-3]), "count")
        if dtype == torch.float16 and a.shape[-1] > _MOST_SUMMED_IN_FLOAT16:
            # Powers of two, which round nothing, make the sum about a mean.
            root = 2.0 ** (math.log2(a.shape[-1]) // 2)
            a, b, divisor = a / root, b / root, divisor / root**2
            output = output if output.bias is None else Affine(output.weight, output.bias / root**2)
        return module.outer_product_mean(a, b, divisor, output, residual, dtype)

    def transition(
        self, x: Tensor, weights: TransitionWeights, residual: Residual | None = None, eps: float = 1e-5
    ) -> Tensor:
        """norm -> linear -> ReLU or SwiGLU -> linear."""
        module, dtype = self._pick("transition", x, weights)
        return module.transition(x, weights, _checked(residual, x.shape[:-1], x), eps, dtype)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """The bare core: see `foldspeed.attention`."""
        if q.ndim < 4 or k.shape != v.shape or k.shape[:-3] != q.shape[:-3] or k.shape[-2:] != q.shape[-2:]:
            raise ValueError(
                "Expected q [..., rows, nq, heads, dim] and k, v [..., rows, nk, heads, dim], "
                f"but got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
            )
        module, dtype = self._pick("attention", q)
        if bias is not None:
            bias = _fit(bias, (*q.shape[:-4], 1, q.shape[-2], q.shape[-3], k.shape[-3]), "bias").squeeze(-4)
        if mask is not None:
            if mask.dtype != torch.bool and not mask.is_floating_point():
                raise ValueError(
                    f"The mask is {mask.dtype}. Give bool (True = attend), or floats to add to the scores."
                )
            mask = _fit(mask, k.shape[:-2], "mask")
        return module.attention(q, k, v, bias, mask, q.shape[-1] ** -0.5 if scale is None else scale, dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """softmax(scale q k + bias) v within each row, without storing the scores.

    q is [..., rows, nq, heads, dim], and so is the result. k and v are [..., rows, nk, heads, dim], and the bias is
    [..., 1, heads, nq, nk]. The mask is [..., rows, nk]: either bool, with True for a key to attend to, or float, which
    is added to the scores and takes a gradient. A fully masked row averages v. The scale defaults to 1 / sqrt(dim).
    """
    return Ops(backend).attention(q, k, v, bias, mask, scale)
