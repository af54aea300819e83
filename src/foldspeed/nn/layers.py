"""The sub-layers of a block. Each works along the rows that it is given, and its block transposes around it.

Each returns its update, or, given a `residual`, the sum. Masks are whole even where the rows are a shard.
"""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from foldspeed.nn.base import Layer, Linear, affines
from foldspeed.ops import (
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from foldspeed.ops.arguments import may_overwrite


class _Attention(Layer):
    _has_one_key = False

    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, key_width = heads, head_width * (1 if self._has_one_key else heads)
        self.norm = nn.LayerNorm(width)
        self.query = Linear(width, heads * head_width, "glorot", bias=False)
        self.key = Linear(width, key_width, "glorot", bias=False)
        self.value = Linear(width, key_width, "glorot", bias=False)
        self.gate = Linear(width, heads * head_width, "gate")
        self.output = Linear(heads * head_width, width, "zero")

    def weights(self) -> AttentionWeights:
        return AttentionWeights(*affines(self.norm, self.query, self.key, self.value, self.gate, self.output))

    def attend(self, x: Tensor, mask: Tensor, bias: Tensor | None, residual: Residual | None) -> Tensor:
        mask = self.shards.split(mask, -2)
        return self.ops.gated_attention(x, mask, bias, self.weights(), self.heads, residual, self.norm.eps)

    def bias_from(self, pair: Tensor, norm: nn.LayerNorm, projection: Linear) -> Tensor:
        bias = self.ops.pair_bias(pair, PairBiasWeights(*affines(norm, projection)), norm.eps)
        return self.shards.gather(bias, -2, pair.shape[-2])


class RowAttention(_Attention):
    """Attention between the residues of each sequence, biased by the pair (Algorithm 7)."""

    def __init__(self, width: int, pair_width: int, heads: int, head_width: int) -> None:
        super().__init__(width, heads, head_width)
        self.pair_norm = nn.LayerNorm(pair_width)
        self.pair_bias = Linear(pair_width, heads, bias=False)

    def forward(self, msa: Tensor, pair: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """msa [sequences, n, c], pair [rows, n, c] and mask [s, n]."""
        return self.attend(msa, mask, self.bias_from(pair, self.pair_norm, self.pair_bias), residual)


class ColumnAttention(_Attention):
    """Attention between the sequences at each residue (Algorithm 8)."""

    def forward(self, columns: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """columns [residues, s, c] and mask [n, s]."""
        return self.attend(columns, mask, None, residual)


class GlobalAttention(_Attention):
    """Column attention with one query per column, for the extra MSA (Algorithm 19)."""

    _has_one_key = True

    def forward(self, columns: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """columns [residues, s, c] and mask [n, s]."""
        mask = self.shards.split(mask, -2)
        return self.ops.global_attention(columns, mask, self.weights(), self.heads, residual, self.norm.eps)


class TriangleAttention(_Attention):
    """Attention along one edge of each triangle, biased by the opposite edge (Algorithm 13; transposed, 14)."""

    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__(width, heads, head_width)
        self.pair_bias = Linear(width, heads, bias=False)

    def forward(self, pair: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """pair [rows, n, c] and mask [n, n]."""
        return self.attend(pair, mask, self.bias_from(pair, self.norm, self.pair_bias), residual)


class TriangleMultiplication(Layer):
    """Each edge updated from the other two of every triangle (Algorithm 11; transposed, 12).

    In DeepMind's weights the incoming product is right[k, i] left[k, j], which transposed is exactly the outgoing one.
    """

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.left, self.left_gate = Linear(width, hidden), Linear(width, hidden, "gate")
        self.right, self.right_gate = Linear(width, hidden), Linear(width, hidden, "gate")
        self.product_norm = nn.LayerNorm(hidden)
        self.output = Linear(hidden, width, "zero")
        self.gate = Linear(width, width, "gate")

    def forward(self, pair: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """pair [rows, n, c] and mask [n, n]."""
        sides = (self.left, self.left_gate, self.right, self.right_gate)
        weights = TriangleWeights(*affines(self.norm, *sides, self.product_norm, self.output, self.gate))
        mask = self.shards.split(mask, -2)
        return self.ops.triangle_multiplication(pair, mask, weights, self.shards, residual, self.norm.eps)


class OuterProductMean(Layer):
    """What the MSA tells the pair (Algorithm 10)."""

    def __init__(self, width: int, hidden: int, pair_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.left, self.right = Linear(width, hidden), Linear(width, hidden)
        self.output = Linear(hidden * hidden, pair_width, "zero")

    def forward(self, columns: Tensor, mask: Tensor, residual: Residual | None = None) -> Tensor:
        """columns [residues, s, c] and mask [n, s] -> [residues, n, pair width]."""
        mask = mask.float().expand(*mask.shape[:-1], columns.shape[-2])  # One row may stand for all, and all count.
        own = self.shards.split(mask, -2)
        with nullcontext() if mask.is_meta else torch.autocast(mask.device.type, enabled=False):
            count = own @ mask.mT  # bfloat16 counts only to 256.
        a, b = self.ops.outer_operands(
            columns, own, OuterWeights(*affines(self.norm, self.left, self.right)), self.norm.eps
        )
        (output,), n = affines(self.output), mask.shape[-2]
        if self.shards.size == 1 or b.ndim > 3 or residual is None or not may_overwrite(residual):
            return self.ops.outer_product_mean(a, self.shards.gather(b, -3, n), count, output, residual)
        # All of a deep alignment's b would be as large as this rank's part of the pair and of the MSA together.
        for some, part in self.shards.in_turn(b, n):
            band = residual.base[:, some]
            scale = None if residual.scale is None else residual.scale.expand_as(residual.base)[:, some]
            band.copy_(self.ops.outer_product_mean(a, part, count[:, some], output, Residual(band, scale, True)))
        return residual.base


class Transition(Layer):
    """A two-layer perceptron on each position (Algorithms 9 and 15)."""

    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = Linear(width, factor * width, "relu")
        self.contract = Linear(factor * width, width, "zero")

    def forward(self, x: Tensor, residual: Residual | None = None) -> Tensor:
        norm, expand, contract = affines(self.norm, self.expand, self.contract)
        return self.ops.transition(x, TransitionWeights(norm, expand, None, contract), residual, self.norm.eps)
