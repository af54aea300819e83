"""Other people's GPU kernels, each inside the plain equations of the ops that it serves."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.ops import WHOLE, Affine, AttentionWeights, Ops, Residual, Shards, TriangleWeights

PACKAGES = {"sdpa": "torch", "cuequivariance": "cuequivariance_ops_torch", "deepspeed": "deepspeed"}
_ATTENTION = ("row_attention", "column_attention", "starting_attention", "ending_attention", "attention")
_HIDDEN = -1e9

# q, k and v are [rows, n, heads, width], the bias is [heads, n, n], and the mask is [rows, n] of bool.
_Core = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], Tensor]


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(PACKAGES[peer]) is not None


def serves(peer: str, subject: str) -> bool:
    return subject in (*_ATTENTION, "block", "model") or (peer == "cuequivariance" and "multiplication" in subject)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    added = (~mask[:, None, None] * _HIDDEN).to(q.dtype)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, added if bias is None else added + bias.to(q.dtype)).transpose(1, 2)


def _cuequivariance(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    if bias is None:
        return _sdpa(q, k, v, bias, mask)
    operands = (x.transpose(1, 2)[None] for x in (q, k, v))
    attend = importlib.import_module("cuequivariance_torch").triangle_attention
    return attend(*operands, bias[None, None], mask[None, :, None, None])[0].transpose(1, 2)


def _deepspeed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor) -> Tensor:
    biases = [(~mask[None, :, None, None] * _HIDDEN), *([] if bias is None else [bias[None, None]])]
    attend = importlib.import_module("deepspeed.ops.deepspeed4science").DS4Sci_EvoformerAttention
    return attend(q[None], k[None], v[None], [x.to(q.dtype).contiguous() for x in biases])[0]


_CORES: dict[str, _Core] = {"sdpa": _sdpa, "cuequivariance": _cuequivariance, "deepspeed": _deepspeed}


def _added(update: Tensor, residual: Residual | None) -> Tensor:
    if residual is None:
        return update
    return residual.base + (update if residual.scale is None else update * residual.scale.to(update.dtype))


@dataclass(frozen=True)
class PeerOps(Ops):
    """For the arguments that our layers give. The other ops are `reference`'s."""

    backend: str = "reference"
    peer: str = "sdpa"

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        if bias is None:  # Over a few templates, which is not what these kernels are for.
            return super().attention(q, k, v, bias, mask, scale)
        return _CORES[self.peer](q, k, v, bias[0], k.new_ones(k.shape[:2], dtype=torch.bool))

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
        assert mask is not None and weights.gate is not None
        y = F.layer_norm(x, x.shape[-1:], *weights.norm, eps)
        q, k, v = (
            F.linear(y, *layer).unflatten(-1, (heads, -1)) for layer in (weights.query, weights.key, weights.value)
        )
        attended = _CORES[self.peer](q, k, v, bias, mask != 0).flatten(-2)
        return _added(F.linear(attended * F.linear(y, *weights.gate).sigmoid(), *weights.output), residual)

    def triangle_multiplication(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: TriangleWeights,
        shards: Shards = WHOLE,
        residual: Residual | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if self.peer != "cuequivariance":
            return super().triangle_multiplication(x, mask, weights, shards, residual, eps)
        w, turned = weights, x.stride(0) < x.stride(1)
        assert mask is not None and w.left_gate is not None and w.right_gate is not None and w.gate is not None
        # Its incoming product is left[k, i] right[k, j], so for a transposed pair the two sides change places.
        order = -1 if turned else 1
        p_in, g_in = (
            Affine(*map(torch.cat, zip(*sides[::order], strict=True)))
            for sides in ((w.left, w.right), (w.left_gate, w.right_gate))
        )
        layers = {"norm_in": w.norm, "p_in": p_in, "g_in": g_in, "norm_out": w.product_norm}
        layers |= {"p_out": w.output, "g_out": w.gate}
        named = {f"{name}_{kind}": value for name, layer in layers.items() for kind, value in layer._asdict().items()}
        x, mask = (x.transpose(0, 1), mask.T) if turned else (x, mask)
        multiply = importlib.import_module("cuequivariance_torch").triangle_multiplicative_update
        update = multiply(x[None], "incoming" if turned else "outgoing", mask[None], **named, eps=eps)[0]
        return _added(update.transpose(0, 1) if turned else update, residual)
