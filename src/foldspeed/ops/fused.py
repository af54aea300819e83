"""The ops of the fused backends, whose kernels take one sample at a time, and weights and masks in float32."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
from foldspeed.ops.operator import Operator, empty_like, is_transposed
from foldspeed.ops.shards import WHOLE, Shards


def _names(layers: Iterable[str]) -> str:
    return " ".join(f"{layer}_weight {layer}_bias" for layer in layers)


def _update_from(position: int) -> Callable[..., Tensor]:
    """Allocates an output like the first input, as wide as the weight at `position` makes it."""
    return lambda *inputs: empty_like(inputs[0], (*inputs[0].shape[:2], inputs[position].shape[0]))


_ATTENTION = Operator(
    "attention", "q k v bias mask offsets", "int heads, float factor", lambda q, *_: q.new_empty(q.shape)
)
_PAIR_BIAS = Operator(
    "pair_bias",
    f"x {_names(PairBiasWeights._fields)}",
    "float eps",
    lambda x, *w: x.new_empty(w[2].shape[0], *x.shape[:2]),
)
_GATED, _GLOBAL = (
    Operator(name, f"x mask bias {_names(AttentionWeights._fields)}", "int heads, float eps", _update_from(-2))
    for name in ("gated_attention", "global_attention")
)
_TRIANGLE = Operator(
    "triangle_multiplication", f"x mask {_names(TriangleWeights._fields)}", "float eps, bool turned", _update_from(-4)
)
_OUTER_OPERANDS = Operator(
    "outer_operands",
    f"x mask {_names(OuterWeights._fields)}",
    "float eps",
    lambda x, _, *w: x.new_empty(x.shape[0], w[2].shape[0] + w[4].shape[0], x.shape[1]),
)
_OUTER_PRODUCT = Operator(
    "outer_product_mean",
    "a b divisor weight bias",
    "",
    lambda a, b, _, weight, bias: a.new_empty(a.shape[0], b.shape[0], weight.shape[0]),
)
_TRANSITION = Operator("transition", f"x {_names(TransitionWeights._fields)}", "float eps", _update_from(-2))


def _float32(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dtype == torch.float32 else x.float()


def _turned(x: Tensor, residual: Residual | None) -> tuple[Tensor, Residual | None]:
    """Both with rows and columns swapped. A kernel that takes tokens one by one is faster in the order of memory."""
    turned = x.transpose(-3, -2)
    if residual is None:
        return turned, None
    base = turned if residual.base is x else residual.base.transpose(-3, -2)
    scale = None if residual.scale is None else residual.scale.expand_as(residual.base).transpose(-3, -2)
    return turned, Residual(base, scale, residual.inplace)


@dataclass(frozen=True)
class Fused:
    """Has the functions that `reference` has. `dtypes` are those that the backend's kernels can load."""

    backend: str
    dtypes: tuple[torch.dtype, ...]

    def _loadable(self, x: Tensor | None) -> Tensor | None:
        return x if x is None or x.dtype in self.dtypes else x.float()

    def _run(
        self,
        operator: Operator,
        data: Sequence[Tensor | None],
        weights: Iterable[Affine | None],
        residual: Residual | None,
        dtype: torch.dtype,
        *settings: Any,
        shards: Shards = WHOLE,
    ) -> Tensor:
        """Run on each sample of `data`, whose first tensor has three axes after those of the batch."""
        flat = [_float32(x) for layer in weights for x in ((None, None) if layer is None else layer)]
        assert data[0] is not None
        batch = data[0].shape[:-3]
        if not batch:
            return operator(self.backend, [*data, *flat], residual, dtype, *settings, shards=shards)

        if not batch.numel():
            # A made-up sample gives the shape, and ties the empty result to the inputs for autograd.
            one = [None if x is None else x.sum(tuple(range(len(batch)))) + 1 for x in data]
            out = operator(self.backend, [*one, *flat], None, dtype, *settings, shards=shards)
            return out.expand(*batch, *out.shape) if residual is None else residual.base + out.to(residual.base)

        base = None if residual is None else residual.base
        scale = None if residual is None or residual.scale is None else residual.scale.expand_as(residual.base)
        if base is not None and may_overwrite(residual):
            for at in itertools.product(*map(range, batch)):
                place = base[at]
                given = [place if x is base else None if x is None else x[at] for x in data]
                in_place = Residual(place, None if scale is None else scale[at], True)
                place.copy_(operator(self.backend, [*given, *flat], in_place, dtype, *settings, shards=shards))
            return base

        def samples(x: Tensor | None) -> Iterable[Tensor | None]:
            return itertools.repeat(None) if x is None else x.flatten(0, len(batch) - 1).unbind()

        results = []
        for *inputs, own_base, own_scale in zip(*map(samples, (*data, base, scale)), strict=False):
            own = None if own_base is None else Residual(inputs[0] if base is data[0] else own_base, own_scale)
            results.append(operator(self.backend, [*inputs, *flat], own, dtype, *settings, shards=shards))
        return (results[0][None] if len(results) == 1 else torch.stack(results)).unflatten(0, batch)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        scale: float,
        dtype: torch.dtype,
    ) -> Tensor:
        masks = (_float32(mask), None) if mask is not None and mask.dtype == torch.bool else (None, _float32(mask))
        data = [q.flatten(-2), k.flatten(-2), v.flatten(-2), self._loadable(bias), *masks]
        return self._run(_ATTENTION, data, [], None, dtype, q.shape[-2], float(scale)).unflatten(-1, q.shape[-2:])

    def pair_bias(self, x: Tensor, w: PairBiasWeights, eps: float, dtype: torch.dtype) -> Tensor:
        if is_transposed(x):
            return self._run(_PAIR_BIAS, [x.transpose(-3, -2)], w, None, dtype, float(eps)).mT
        return self._run(_PAIR_BIAS, [x], w, None, dtype, float(eps))

    def gated_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        bias: Tensor | None,
        w: AttentionWeights,
        heads: int,
        residual: Residual | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        return self._run(_GATED, [x, _float32(mask), self._loadable(bias)], w, residual, dtype, heads, float(eps))

    def global_attention(
        self,
        x: Tensor,
        mask: Tensor | None,
        w: AttentionWeights,
        heads: int,
        residual: Residual | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        return self._run(_GLOBAL, [x, _float32(mask), None], w, residual, dtype, heads, float(eps))

    def triangle_multiplication(
        self,
        x: Tensor,
        mask: Tensor | None,
        w: TriangleWeights,
        shards: Shards,
        residual: Residual | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        if turned := is_transposed(x):
            (x, residual), mask = _turned(x, residual), None if mask is None else mask.mT
        out = self._run(_TRIANGLE, [x, _float32(mask)], w, residual, dtype, float(eps), turned, shards=shards)
        return out.transpose(-3, -2) if turned else out

    def outer_operands(self, x: Tensor, mask: Tensor | None, w: OuterWeights, eps: float, dtype: torch.dtype) -> Tensor:
        return self._run(_OUTER_OPERANDS, [x, _float32(mask)], w, None, dtype, float(eps))

    def outer_product_mean(
        self, a: Tensor, b: Tensor, divisor: Tensor, output: Affine, residual: Residual | None, dtype: torch.dtype
    ) -> Tensor:
        return self._run(_OUTER_PRODUCT, [a, b, divisor], [output], residual, dtype)

    def transition(
        self, x: Tensor, w: TransitionWeights, residual: Residual | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        if turned := is_transposed(x):
            x, residual = _turned(x, residual)
        out = self._run(_TRANSITION, [x], w, residual, dtype, float(eps))
        return out.transpose(-3, -2) if turned else out
