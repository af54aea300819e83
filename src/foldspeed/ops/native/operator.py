"""One kernel as a pair of torch operators, forward and backward, which autograd and `torch.compile` understand."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldspeed.ops.arguments import Residual, is_plain, may_overwrite
from foldspeed.ops.native import library
from foldspeed.ops.native.library import Build, Variable
from foldspeed.ops.shards import WHOLE, Shards

_WITHOUT_GRADIENT = ("mask", "divisor")


class Launch(NamedTuple):
    """One run of a kernel, in either direction, with all its tensors allocated."""

    build: Build
    backward: bool
    inputs: list[Variable]
    out: Variable
    scale: Tensor | None
    addend: Tensor | None  # Goes onto the output, or in backward onto the first input's gradient.
    kept: Tensor  # What forward leaves for backward, beside the inputs. It is empty if there is nothing.
    settings: tuple[Any, ...]
    dtype: torch.dtype
    shards: Shards


def is_transposed(x: Tensor) -> bool:
    """Whether [..., rows, n, channels] is stored column after column."""
    return x.ndim >= 3 and bool(x.stride(-3) > 0) and bool(x.stride(-3) < x.stride(-2))


def empty_like(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """An empty tensor that is transposed if `x` is, so that transposing it back is free."""
    shape = x.shape if shape is None else shape
    if is_transposed(x):
        return x.new_empty_strided(shape, (shape[2], shape[0] * shape[2], 1))
    return x.new_empty(shape)


def _readable(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


class Operator:
    """Registers `foldspeed::NAME` and `foldspeed::NAME_backward`.

    Both take the inputs, then the epilogue (`scale`, `base`, and `adds_input` if the base is the first input),
    `training`, the compute dtype and the settings. Backward recomputes from the inputs. An operator with `kept_shape`
    also has a tensor of that shape in training, which forward fills and returns beside its result, and backward reads.
    """

    def __init__(
        self,
        name: str,
        inputs: str,
        settings: str,
        allocate: Callable[..., Tensor],
        launch: Callable[[Launch], None],
        kept_shape: Callable[..., Sequence[int]] = lambda *_: (0,),
    ) -> None:
        self.names, self.allocate, self.launch, self.kept_shape = inputs.split(), allocate, launch, kept_shape
        self.count = len(self.names)
        tensors = ", ".join(f"Tensor? {name}" for name in (*self.names, "scale", "base"))
        arguments = f"{tensors}, bool adds_input, bool training, ScalarType dtype{', ' if settings else ''}{settings}"
        self.forward_op = torch.library.custom_op(
            f"foldspeed::{name}",
            self.forward,
            mutates_args=(),
            device_types="cpu",
            schema=f"({arguments}) -> (Tensor, Tensor)",
        )
        self.backward_op = torch.library.custom_op(
            f"foldspeed::{name}_backward",
            self.backward,
            mutates_args=(),
            device_types="cpu",
            schema=f"(Tensor grad, bool[] wanted, Tensor kept, {arguments}) -> Tensor[]",
        )
        self.forward_op.register_fake(lambda *arguments: (self._output(*arguments), self._kept(*arguments)))
        self.backward_op.register_fake(self._gradients)
        self.forward_op.register_autograd(
            lambda ctx, grad, _: self.differentiate(ctx, grad, ctx.needs_input_grad, self.backward_op),
            setup_context=lambda ctx, inputs, output: self.remember(ctx, inputs, output[1]),
        )

    def _output(self, *arguments: Any) -> Tensor:
        base = arguments[self.count + 1]
        return self.allocate(*arguments[: self.count]) if base is None else empty_like(base)

    def _kept(self, *arguments: Any) -> Tensor:
        training, dtype = arguments[self.count + 3 : self.count + 5]
        return arguments[0].new_empty(self.kept_shape(*arguments[: self.count]) if training else 0, dtype=dtype)

    def _gradients(self, grad: Tensor, wanted: list[bool], kept: Tensor, *arguments: Any) -> list[Tensor]:
        return [empty_like(x) for x, want in zip(arguments, wanted, strict=False) if want]

    def forward(self, *arguments: Any, out: Tensor | None = None, shards: Shards = WHOLE) -> tuple[Tensor, Tensor]:
        inputs = [Variable(_readable(x)) for x in arguments[: self.count]]
        scale, base, adds_input, _, dtype, *settings = arguments[self.count :]
        build = library.build_for(dtype)
        out = build.fresh(self._output(*arguments)) if out is None else out
        scale = None if scale is None else _readable(scale.expand_as(out))
        addend = inputs[0].value if adds_input else _readable(base)
        kept = build.fresh(self._kept(*arguments))
        self.launch(Launch(build, False, inputs, Variable(out), scale, addend, kept, tuple(settings), dtype, shards))
        return out, kept

    def backward(
        self, grad: Tensor, wanted: list[bool], kept: Tensor, *arguments: Any, shards: Shards = WHOLE
    ) -> list[Tensor]:
        scale, _, adds_input, _, dtype, *settings = arguments[self.count :]
        build, out = library.build_for(dtype), Variable(None, _readable(grad))
        gradients = [build.fresh(x) for x in self._gradients(grad, wanted, kept, *arguments)]
        remaining = iter(gradients)
        inputs = [
            Variable(_readable(x), next(remaining) if want else None)
            for x, want in zip(arguments, wanted, strict=False)
        ]
        scale = None if scale is None else _readable(scale.expand_as(grad))
        addend = out.grad if adds_input else None
        self.launch(Launch(build, True, inputs, out, scale, addend, kept, tuple(settings), dtype, shards))
        return gradients

    def remember(self, ctx: Any, arguments: Sequence[Any], kept: Tensor) -> None:
        ctx.mark_non_differentiable(kept)
        ctx.set_materialize_grads(False)  # Or autograd would make zeros as large as `kept`.
        ctx.save_for_backward(kept, *arguments[: self.count + 1])
        ctx.rest = arguments[self.count + 2 :]

    def differentiate(
        self, ctx: Any, grad: Tensor | None, needed: Sequence[bool], backward: Callable[..., list[Tensor]]
    ) -> tuple[Tensor | None, ...]:
        needed = [need and grad is not None for need in needed[: self.count + 2]]
        wanted = [need and name not in _WITHOUT_GRADIENT for need, name in zip(needed, self.names, strict=False)]
        remaining = iter(backward(grad, wanted, *ctx.saved_tensors, None, *ctx.rest) if any(wanted) else ())
        of_base = grad if needed[self.count + 1] else None
        return *(next(remaining) if want else None for want in wanted), None, of_base, *(None for _ in ctx.rest)

    def __call__(
        self,
        inputs: Sequence[Tensor | None],
        residual: Residual | None,
        dtype: torch.dtype,
        *settings: Any,
        shards: Shards = WHOLE,
    ) -> Tensor:
        base, scale = (None, None) if residual is None else (residual.base, residual.scale)
        adds_input = base is inputs[0]
        scale = None if scale is None else scale.detach().float()
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        arguments = (*inputs, scale, None if adds_input else base, adds_input, training, dtype, *settings)
        if base is not None and may_overwrite(residual) and all(x is None or is_plain(x) for x in inputs):
            torch.autograd.graph.increment_version(base)
            return self.forward(*arguments, out=base, shards=shards)[0]
        if shards.size > 1:
            return _Sharded.apply(self, shards, *arguments)[0]
        return self.forward_op(*arguments)[0]


class _Sharded(torch.autograd.Function):
    """The same kernel with a gather inside it. An operator's schema has no room for the `Shards`."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, shards: Shards, *arguments: Any) -> tuple[Tensor, Tensor]:
        ctx.operator, ctx.shards = operator, shards
        out, kept = operator.forward(*arguments, shards=shards)
        operator.remember(ctx, arguments, kept)
        return out, kept

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        def backward(*arguments: Any) -> list[Tensor]:
            return ctx.operator.backward(*arguments, shards=ctx.shards)

        return None, None, *ctx.operator.differentiate(ctx, grad, ctx.needs_input_grad[2:], backward)
