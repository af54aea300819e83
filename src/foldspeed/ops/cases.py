"""Every op with random inputs and weights, in any shape and with any of its options: what checks of a backend run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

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
from foldspeed.ops.dispatch import Ops
from foldspeed.ops.precision import autocast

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
FAR = 2**31

_Call = Callable[[], Tensor]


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
    far: bool = False  # An input's last token lies more than FAR elements after its first.


class Case:
    """Holds values that bfloat16 can hold, so that all precisions and devices start from the same numbers."""

    def __init__(self, op: str, shape: Shape, seed: int = 0, device: torch.device | str = "cpu") -> None:
        self.op, self.shape, self.seed, self.device = op, shape, seed, torch.device(device)

    def run(
        self,
        backend: str,
        dtype: torch.dtype,
        compute: torch.dtype | None = None,
        frozen: Collection[str] = (),
        gradients: bool = True,
        inplace: bool = False,
    ) -> dict[str, Tensor]:
        """The output and the gradient of every input, for activations in `dtype` under autocast to `compute`."""
        self.generator, self.dtype, self.frozen = torch.Generator().manual_seed(self.seed), dtype, frozen
        self.inplace, self.used = inplace, 0
        self.leaves: dict[str, Tensor] = {}
        self.expanse = torch.empty(0, dtype=dtype, device=self.device)
        call = getattr(self, self.op)(Ops(backend))
        with torch.set_grad_enabled(gradients), autocast(compute or torch.float32, self.device):
            self.out = out = call()
        assert out.dtype == dtype
        results = {"out": out.detach().clone()}
        if gradients:
            out.backward(self.random(*out.shape).to(self.device, dtype))
            results |= {name: x.grad for name, x in self.leaves.items() if x.requires_grad}
        return results

    def random(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator, dtype=torch.float32) * scale + mean).bfloat16()

    def leaf(self, name: str, values: Tensor, activation: bool = False) -> Tensor:
        dtype = self.dtype if activation else torch.promote_types(self.dtype, torch.float32)
        self.leaves[name] = values.to(self.device, dtype).requires_grad_(name not in self.frozen)
        return self.leaves[name]

    def spread(self, values: Tensor) -> Tensor:
        """With the first axis far apart, in memory that is otherwise never touched."""
        if not self.shape.far or self.dtype == torch.float64:
            return values
        step, each = (FAR // (len(values) - 1) // 16 + 1) * 16, values[0].numel()
        if not self.used:
            self.expanse = self.expanse.new_empty(FAR + 2**22)
        far = self.expanse.new_empty(0).set_(
            self.expanse.untyped_storage(), self.used, values.shape, (step, *values.stride()[1:])
        )
        self.used += (each // 16 + 1 + len(values)) * 16  # Rounding up each step has moved the last row that far.
        return far.copy_(values)

    def tokens(self, name: str, rows: int, n: int, width: int) -> Tensor:
        if not self.shape.strided:
            return self.leaf(name, self.spread(self.random(*self.shape.batch, rows, n, width, mean=0.3)), True)
        wider = self.leaf(name, self.spread(self.random(*self.shape.batch, n, rows, width + 3, mean=0.3)), True)
        return wider[..., 2:-1].transpose(-3, -2)

    def mask(self, rows: int, n: int) -> Tensor | None:
        """The second row is all masked, and the first and the third only near their ends."""
        if self.shape.bare:
            return None
        mask = torch.rand(*self.shape.batch, n, rows, generator=self.generator).mT > 0.25
        mask[..., :1, : n - 2] = mask[..., 2:3, : n - n // 3] = True
        mask[..., 1:2, :] = False
        return (mask.float() if self.shape.strided else mask.contiguous()).to(self.device)

    def linear(self, name: str, outputs: int, inputs: int) -> Affine:
        weight = self.leaf(f"{name}.weight", self.random(outputs, inputs, scale=inputs**-0.5))
        return Affine(weight, None if self.shape.bare else self.leaf(f"{name}.bias", self.random(outputs, scale=0.3)))

    def gate(self, name: str, outputs: int) -> Affine | None:
        return None if self.shape.bare else self.linear(name, outputs, self.shape.width)

    def norm(self, name: str, width: int) -> Affine:
        weight = self.leaf(f"{name}.weight", self.random(width, scale=0.2, mean=1))
        return Affine(weight, None if self.shape.bare else self.leaf(f"{name}.bias", self.random(width, scale=0.3)))

    def residual(self, x: Tensor | None, rows: int, n: int) -> Residual | None:
        if not self.shape.residual:
            return None
        self.base = self.tokens("base", rows, n, self.shape.width) if self.shape.other or x is None else x
        shared = (rows, 1) if self.shape.strided else (n,)
        scale = (torch.rand(*shared, self.shape.width, generator=self.generator) > 0.25) * 2.0
        return Residual(self.base, scale.to(self.device), self.inplace)

    def attention(self, ops: Ops) -> _Call:
        s, keys = self.shape, self.shape.n + 3
        q, k, v = (
            self.tokens(name, s.rows, n, s.heads * s.head_width).unflatten(-1, (s.heads, s.head_width))
            for name, n in (("q", s.n), ("k", keys), ("v", keys))
        )
        bias = None if s.bare else self.leaf("bias", self.random(*s.batch, 1, s.heads, s.n, keys))
        mask = self.mask(s.rows, keys)
        if mask is not None and s.other:
            mask = self.leaf("mask", self.random(*mask.shape).masked_fill(mask.cpu() == 0, -torch.inf))
        elif mask is not None:
            mask = mask.bool()
        return lambda: ops.attention(q, k, v, bias, mask, 0.25 if s.other else None)

    def pair_bias(self, ops: Ops) -> _Call:
        s = self.shape
        x = self.tokens("x", s.rows, s.n, s.width)
        weights = PairBiasWeights(self.norm("norm", s.width), self.linear("projection", s.heads, s.width))
        return lambda: ops.pair_bias(x, weights, 1e-3 if s.other else 1e-5)

    def _self_attention(self, key_heads: int) -> tuple[Tensor, Tensor | None, AttentionWeights, Residual | None]:
        s, hidden = self.shape, self.shape.heads * self.shape.head_width
        x = self.tokens("x", s.rows, s.n, s.width)
        weights = AttentionWeights(
            self.norm("norm", s.width),
            self.linear("query", hidden, s.width),
            self.linear("key", key_heads * s.head_width, s.width),
            self.linear("value", key_heads * s.head_width, s.width),
            self.gate("gate", hidden),
            self.linear("output", s.width, hidden),
        )
        return x, self.mask(s.rows, s.n), weights, self.residual(x, s.rows, s.n)

    def gated_attention(self, ops: Ops) -> _Call:
        s = self.shape
        x, mask, weights, residual = self._self_attention(s.heads)
        bias = None if s.bare else self.leaf("bias", self.random(*s.batch, s.heads, s.n, s.n), True)
        return lambda: ops.gated_attention(
            x, mask, bias.mT if s.strided and bias is not None else bias, weights, s.heads, residual
        )

    def global_attention(self, ops: Ops) -> _Call:
        x, mask, weights, residual = self._self_attention(1)
        return lambda: ops.global_attention(x, mask, weights, self.shape.heads, residual)

    def triangle_multiplication(self, ops: Ops) -> _Call:
        s, hidden = self.shape, self.shape.heads * self.shape.head_width
        x, mask = self.tokens("x", s.n, s.n, s.width), self.mask(s.n, s.n)
        weights = TriangleWeights(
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
        return lambda: ops.triangle_multiplication(x, mask, weights, residual=residual)

    def outer_operands(self, ops: Ops) -> _Call:
        s = self.shape
        x, mask = self.tokens("x", s.rows, s.n, s.width), self.mask(s.rows, s.n)
        left, right = self.linear("left", s.head_width, s.width), self.linear("right", s.head_width + 1, s.width)
        weights = OuterWeights(self.norm("norm", s.width), left, right)
        return lambda: torch.cat([side.mul_(2) for side in ops.outer_operands(x, mask, weights)], -2)

    def outer_product_mean(self, ops: Ops) -> _Call:
        s, sequences = self.shape, self.shape.width - 5
        a, b = self.tokens("a", s.rows, s.head_width, sequences), self.tokens("b", s.n, s.head_width + 1, sequences)
        count = torch.randint(1, 9, (*s.batch, s.rows, s.n), generator=self.generator).to(self.device)
        output = self.linear("output", s.width, s.head_width * (s.head_width + 1))
        residual = self.residual(None, s.rows, s.n)
        return lambda: ops.outer_product_mean(a, b, count, output, residual)

    def transition(self, ops: Ops) -> _Call:
        s, hidden = self.shape, 2 * self.shape.width + 1
        x, norm = self.tokens("x", s.rows, s.n, s.width), self.norm("norm", s.width)
        expand, swish = self.linear("expand", hidden, s.width), None
        if s.other:
            swish = self.linear("swish", hidden, s.width)
        weights = TransitionWeights(norm, expand, swish, self.linear("contract", s.width, hidden))

        def exact(*tensors: Tensor | None) -> list:
            return [None if each is None else each.detach().cpu().double() for each in tensors]

        # Keep off ReLU's kink, where one rounding changes a gradient: draw such tokens again.
        values = x.detach().cpu()
        while (
            near := (
                F.linear(F.layer_norm(values.double(), [s.width], *exact(*norm)), *exact(*expand)).abs() < 1e-4
            ).any(-1)
        ).any():
            values[near] = self.random(int(near.sum()), s.width).to(x.dtype)
        x.detach().copy_(values)
        residual = self.residual(x, s.rows, s.n)
        return lambda: ops.transition(x, weights, residual)
