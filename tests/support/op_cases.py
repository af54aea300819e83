"""Every op with random inputs and weights, in any shape and with any of its options."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from foldspeed import ops
from foldspeed.ops import Affine, Residual

OPS = (
    "attention",
    "pair_bias",
    "gated_attention",
    "global_attention",
    "triangle_multiplication",
    "outer_operands",
    "outer_product_mean",
    "transition",
)


@dataclass(frozen=True)
class Shape:
    rows: int
    n: int
    width: int = 24
    heads: int = 2
    head_width: int = 8
    batch: tuple[int, ...] = ()
    strided: bool = False
    bare: bool = False  # No bias, gate or mask that can be left out.
    other: bool = False  # SwiGLU; a float mask; a residual that is not the input.
    residual: bool = False


class Case:
    """Holds float64 values that bfloat16 can hold too, so that all precisions start from the same numbers."""

    def __init__(self, op, shape, seed=0):
        self.op, self.shape, self.seed = op, shape, seed

    def run(self, backend, dtype, compute=None, frozen=(), gradients=True, inplace=False):
        """The output and the gradient of every input, for activations in `dtype` under autocast to `compute`."""
        self.generator, self.leaves = torch.Generator().manual_seed(self.seed), {}
        self.dtype, self.frozen, self.inplace = dtype, frozen, inplace
        call = getattr(self, self.op)(ops.Ops(backend))
        with torch.set_grad_enabled(gradients), ops.autocast(compute or torch.float32):
            self.out = out = call()
        assert out.dtype == dtype
        results = {"out": out.detach().clone()}
        if gradients:
            out.backward(self.random(*out.shape).to(dtype))
            results |= {name: x.grad for name, x in self.leaves.items() if x.requires_grad}
        return results

    def random(self, *shape, scale=1.0, mean=0.0):
        return (torch.randn(shape, generator=self.generator) * scale + mean).bfloat16().double()

    def leaf(self, name, values, activation=False):
        dtype = self.dtype if activation else torch.promote_types(self.dtype, torch.float32)
        self.leaves[name] = values.to(dtype).requires_grad_(name not in self.frozen)
        return self.leaves[name]

    def tokens(self, name, rows, n, width):
        if not self.shape.strided:
            return self.leaf(name, self.random(*self.shape.batch, rows, n, width, mean=0.3), True)
        wider = self.leaf(name, self.random(*self.shape.batch, n, rows, width + 3, mean=0.3), True)
        return wider[..., 2:-1].transpose(-3, -2)

    def mask(self, rows, n):
        if self.shape.bare:
            return None
        mask = torch.rand(*self.shape.batch, n, rows, generator=self.generator).mT > 0.25
        mask[..., 1:2, :] = False
        return mask.float() if self.shape.strided else mask.contiguous()

    def linear(self, name, outputs, inputs):
        weight = self.leaf(f"{name}.weight", self.random(outputs, inputs, scale=inputs**-0.5))
        return Affine(weight, None if self.shape.bare else self.leaf(f"{name}.bias", self.random(outputs, scale=0.3)))

    def gate(self, name, outputs):
        return None if self.shape.bare else self.linear(name, outputs, self.shape.width)

    def norm(self, name, width):
        weight = self.leaf(f"{name}.weight", self.random(width, scale=0.2, mean=1))
        return Affine(weight, None if self.shape.bare else self.leaf(f"{name}.bias", self.random(width, scale=0.3)))

    def residual(self, x, rows, n):
        if not self.shape.residual:
            return None
        self.base = self.tokens("base", rows, n, self.shape.width) if self.shape.other or x is None else x
        shared = (rows, 1) if self.shape.strided else (n,)
        scale = (torch.rand(*shared, self.shape.width, generator=self.generator) > 0.25) * 2.0
        return Residual(self.base, scale, self.inplace)

    def attention(self, backend):
        s, keys = self.shape, self.shape.n + 3
        q, k, v = (
            self.tokens(name, s.rows, n, s.heads * s.head_width).unflatten(-1, (s.heads, s.head_width))
            for name, n in (("q", s.n), ("k", keys), ("v", keys))
        )
        bias = None if s.bare else self.leaf("bias", self.random(*s.batch, 1, s.heads, s.n, keys))
        mask = self.mask(s.rows, keys)
        if mask is not None and s.other:
            mask = self.leaf("mask", self.random(*mask.shape).masked_fill(mask == 0, -torch.inf))
        elif mask is not None:
            mask = mask.bool()
        return lambda: backend.attention(q, k, v, bias, mask, 0.25 if s.other else None)

    def pair_bias(self, backend):
        s = self.shape
        x = self.tokens("x", s.rows, s.n, s.width)
        weights = ops.PairBiasWeights(self.norm("norm", s.width), self.linear("projection", s.heads, s.width))
        return lambda: backend.pair_bias(x, weights, 1e-3 if s.other else 1e-5)

    def _self_attention(self, key_heads):
        s, hidden = self.shape, self.shape.heads * self.shape.head_width
        x = self.tokens("x", s.rows, s.n, s.width)
        weights = ops.AttentionWeights(
            self.norm("norm", s.width),
            self.linear("query", hidden, s.width),
            *(self.linear(name, key_heads * s.head_width, s.width) for name in ("key", "value")),
            self.gate("gate", hidden),
            self.linear("output", s.width, hidden),
        )
        return x, self.mask(s.rows, s.n), weights, self.residual(x, s.rows, s.n)

    def gated_attention(self, backend):
        s = self.shape
        x, mask, weights, residual = self._self_attention(s.heads)
        bias = None if s.bare else self.leaf("bias", self.random(*s.batch, s.heads, s.n, s.n), True)
        return lambda: backend.gated_attention(
            x, mask, bias.mT if s.strided and not s.bare else bias, weights, s.heads, residual
        )

    def global_attention(self, backend):
        x, mask, weights, residual = self._self_attention(1)
        return lambda: backend.global_attention(x, mask, weights, self.shape.heads, residual)

    def triangle_multiplication(self, backend):
        s, hidden = self.shape, self.shape.heads * self.shape.head_width
        x, mask = self.tokens("x", s.n, s.n, s.width), self.mask(s.n, s.n)
        weights = ops.TriangleWeights(
            self.norm("norm", s.width),
            self.linear("left", hidden, s.width),
            self.gate("left_gate", hidden),
            self.linear("right", hidden, s.width),
            self.gate("right_gate", hidden),
            self.norm("product_norm", hidden),
            self.linear("output", s.width, hidden),
            self.gate("gate", s.width),
        )
        residual = self.residual(x, s.n, s.n)
        return lambda: backend.triangle_multiplication(x, mask, weights, residual=residual)

    def outer_operands(self, backend):
        s = self.shape
        x, mask = self.tokens("x", s.rows, s.n, s.width), self.mask(s.rows, s.n)
        left, right = self.linear("left", s.head_width, s.width), self.linear("right", s.head_width + 1, s.width)
        weights = ops.OuterWeights(self.norm("norm", s.width), left, right)
        return lambda: torch.cat([side.mul_(2) for side in backend.outer_operands(x, mask, weights)], -2)

    def outer_product_mean(self, backend):
        s, sequences = self.shape, self.shape.width - 5
        a, b = self.tokens("a", s.rows, s.head_width, sequences), self.tokens("b", s.n, s.head_width + 1, sequences)
        count = torch.randint(1, 9, (*s.batch, s.rows, s.n), generator=self.generator)
        output = self.linear("output", s.width, s.head_width * (s.head_width + 1))
        residual = self.residual(None, s.rows, s.n)
        return lambda: backend.outer_product_mean(a, b, count, output, residual)

    def transition(self, backend):
        s, hidden = self.shape, 2 * self.shape.width + 1
        x, norm, expand = (
            self.tokens("x", s.rows, s.n, s.width),
            self.norm("norm", s.width),
            self.linear("expand", hidden, s.width),
        )
        swish = self.linear("swish", hidden, s.width) if s.other else None
        weights = ops.TransitionWeights(norm, expand, swish, self.linear("contract", s.width, hidden))
        with torch.no_grad():
            # Keep off ReLU's kink, where one rounding changes a gradient: draw such tokens again.
            exact = [[None if w is None else w.double() for w in layer] for layer in (norm, expand)]
            while (
                near := (F.linear(F.layer_norm(x.double(), [s.width], *exact[0]), *exact[1]).abs() < 1e-4).any(-1)
            ).any():
                x.detach()[near] = self.random(int(near.sum()), s.width).to(x.dtype)
        residual = self.residual(x, s.rows, s.n)
        return lambda: backend.transition(x, weights, residual)
