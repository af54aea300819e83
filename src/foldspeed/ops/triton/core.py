"""Launching the core of attention. q, k and v are [rows, n, heads × width]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldspeed.ops.triton.kernels import attention
from foldspeed.ops.triton.launching import Call, Launcher
from foldspeed.ops.triton.tiles import Tile
from foldspeed.ops.triton.views import block_for, cdiv, padded, per_token, tokens

_LARGEST_TILE = 128
_BIAS_TILES = 1056  # Of 64 × 64, which fill a large GPU. Where a bias has fewer, its sum over rows is split.


class Bias(NamedTuple):
    """Padded to whole tiles. Backward also has it transposed, and sums its gradient in float32."""

    upright: Tensor | None = None
    turned: Tensor | None = None
    grad: Tensor | None = None

    @classmethod
    def of(cls, bias: Tensor | None, grad: Tensor | None, backward: bool) -> "Bias":
        if bias is None:
            return cls()
        total = None if grad is None else torch.zeros(bias.shape, dtype=torch.float32, device=bias.device)
        return cls(_whole_tiles(bias), _whole_tiles(bias.mT) if backward else None, total)


def _whole_tiles(bias: Tensor) -> Tensor:
    heads, down, across = bias.shape
    if down % _LARGEST_TILE == across % _LARGEST_TILE == 0:
        return bias.contiguous()
    whole = bias.new_zeros(heads, padded(down, _LARGEST_TILE), padded(across, _LARGEST_TILE))
    whole[:, :down, :across] = bias
    return whole


class Core:
    """Attention on a band of rows. `mask` is [rows, keys]: 0 and 1, or if `additive` what to add to the scores."""

    def __init__(
        self,
        launch: Launcher,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        bias: Bias,
        mask: Tensor | None,
        factor: float | None = None,
        additive: bool = False,
    ) -> None:
        self.launch, self.heads, self.bias = launch, heads, bias
        (self.rows, self.nq, hidden), self.nk = q.shape, k.shape[1]
        width = hidden // heads
        self.operands = tokens(q), tokens(k), tokens(v)
        self.steps = [16 if n <= 16 else _LARGEST_TILE for n in (self.nq, self.nk)]
        self.nq_padded, nk_padded = map(padded, (self.nq, self.nk), self.steps)
        self.constants = {"HEADS": heads, "D": width, "BD": block_for(width), "ADDITIVE": additive}
        head_bytes = block_for(width) * launch.dtype.itemsize
        self.size = "general" if head_bytes > 128 else "wide" if head_bytes > 64 else "narrow"
        if launch.dtype == torch.float32 and self.size == "narrow":
            self.size = "wide"
        if self.nq <= 16:
            self.size = "short"
        self.clear = packed = None
        if mask is not None:
            self.clear = torch.empty(self.rows, dtype=torch.int32, device=mask.device)
            packed = launch.floats(self.rows, nk_padded)
            arguments = (packed, self.clear, *per_token(mask), self.nk, nk_padded)
            launch(Call(attention.pack_mask, "general", lambda _: self.rows, arguments, {"ADDITIVE": additive}), 0)
        factor = width**-0.5 if factor is None else factor
        self.rest = (packed, factor, self.rows, self.nq, self.nk, self.nq_padded, nk_padded)

    def _run(self, kernel: Any, programs: Callable[[Tile], int], *arguments: Any) -> None:
        call = Call(kernel, self.size, programs, (*arguments, *self.rest), dict(self.constants), (self.steps[1], 0))
        self.launch(call, self.rows * self.nq)

    def _by_queries(self, tile: Tile) -> int:
        return self.rows * self.heads * cdiv(self.nq, tile.m)

    def forward(self, out: Tensor, statistics: Tensor | None) -> None:
        """`out` may not be one of the operands."""
        arguments = (tokens(out), statistics, *self.operands, tokens(self.bias.upright), self.clear)
        self._run(attention.attend, self._by_queries, *arguments)

    def backward(
        self,
        d_q: Tensor,
        d_k: Tensor,
        d_v: Tensor,
        out: Tensor,
        grad: Tensor,
        statistics: Tensor,
        of_mask: bool = False,
    ) -> Tensor | None:
        """It adds to the gradient of the bias. -> that of an additive mask, if it is wanted."""
        rows, heads, nq, nk, bias = self.rows, self.heads, self.nq, self.nk, self.bias
        terms = self.launch.floats(rows, heads, 3, self.nq_padded)
        if nq < self.nq_padded:
            terms.zero_()
        d_mask = self.launch.floats(rows, heads, nk) if of_mask else None
        read, upright = (terms, tokens(grad), *self.operands), (tokens(bias.upright), self.clear)
        self._run(attention.query_gradient, self._by_queries, tokens(d_q), tokens(out), statistics, *read, *upright)
        self._run(
            attention.key_gradients,
            lambda tile: rows * heads * cdiv(nk, tile.n),
            *(tokens(d_k), tokens(d_v), d_mask, *read, tokens(bias.turned)),
        )
        if bias.grad is not None and bias.upright is not None:
            splits = max(1, min(cdiv(rows, 4), _BIAS_TILES // (heads * cdiv(nq, 64) * cdiv(nk, 64))))
            shares = self.launch.floats(splits, *bias.upright.shape)
            self._run(
                attention.bias_gradient,
                lambda tile: splits * heads * cdiv(nq, tile.m) * cdiv(nk, tile.n),
                *(tokens(shares.flatten(0, 1)), splits, *read, *upright),
            )
            bias.grad.add_(shares[0, :, :nq, :nk] if splits == 1 else shares[..., :nq, :nk].sum(0))
        return None if d_mask is None else d_mask.sum(1)
