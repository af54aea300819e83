"""What the ops take beside their input. Ops never see a module, and read the weights anew on every call."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class Affine(NamedTuple):
    """The parameters of an `nn.Linear` or an `nn.LayerNorm`, in its own layout."""

    weight: Tensor
    bias: Tensor | None = None

    def outputs(self, part: slice) -> "Affine":
        """The same layer, with only some of its outputs."""
        return Affine(self.weight[part], None if self.bias is None else self.bias[part])


class Variable(NamedTuple):
    """An input or the output of a fused op, and its gradient where backward reads or writes one."""

    value: Tensor | None = None
    grad: Tensor | None = None


class PairBiasWeights(NamedTuple):
    """The projection has one output for each head."""

    norm: Affine
    projection: Affine


class AttentionWeights(NamedTuple):
    """Each projection has its heads side by side. In global attention, `key` and `value` have a single head."""

    norm: Affine
    query: Affine
    key: Affine
    value: Affine
    gate: Affine | None
    output: Affine


class TriangleWeights(NamedTuple):
    """`left` and `right` make the operands. `product_norm` and `output` read their product, and `gate` the input."""

    norm: Affine
    left: Affine
    left_gate: Affine | None
    right: Affine
    right_gate: Affine | None
    product_norm: Affine
    output: Affine
    gate: Affine | None

    def channels(self, part: slice) -> "TriangleWeights":
        """The same weights, with only some channels of the two operands."""
        left_gate, right_gate = (
            None if gate is None else gate.outputs(part) for gate in (self.left_gate, self.right_gate)
        )
        return TriangleWeights(
            self.norm, self.left.outputs(part), left_gate, self.right.outputs(part), right_gate, *self[5:]
        )


class OuterWeights(NamedTuple):
    """`left` and `right` make the operands for the rows and for the columns of the pair."""

    norm: Affine
    left: Affine
    right: Affine


class TransitionWeights(NamedTuple):
    """The hidden layer is relu(expand(x)), or, if `swish` is given, expand(x) * silu(swish(x))."""

    norm: Affine
    expand: Affine
    swish: Affine | None
    contract: Affine


class Residual(NamedTuple):
    """Asks an op for `base + scale * update` in place of the bare update.

    `scale` is dropout: it broadcasts against the update, and takes no gradient. `inplace` lets the op write its result
    over `base`, which it does only with gradients off. Use the result either way.
    """

    base: Tensor
    scale: Tensor | None = None
    inplace: bool = False


def turned(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Views of an input and of its mask, with rows and columns swapped."""
    return x.transpose(-3, -2), None if mask is None else mask.mT


def is_plain(x: Tensor) -> bool:
    """A subclass may have no memory of its own, and must see the operators that are called on it."""
    return type(x) in (Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    """Whether a compiler or a tracer is recording torch's operators. It would not see a kernel that is no operator."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active()


def may_overwrite(residual: Residual | None) -> bool:
    if residual is None or not residual.inplace or torch.is_grad_enabled() or is_watched():
        return False
    return type(residual.base) is Tensor and residual.base.stride(-1) == 1 and 0 not in residual.base.stride()
