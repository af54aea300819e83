"""One fused op as a pair of torch operators, forward and backward, which autograd and `torch.compile` understand."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from foldspeed.ops.arguments import Residual, Variable, is_plain, is_watched, may_overwrite
from foldspeed.ops.shards import WHOLE, Shards

_WITHOUT_GRADIENT = ("mask", "divisor")

Shapes = tuple[Sequence[int], Sequence[int]]
NOTHING_KEPT: Shapes = ((0,), (0,))


class Launch(NamedTuple):
    """One run of an op, in either direction, with all its results allocated."""

    backward: bool
    inputs: list[Variable]
    out: Variable
    scale: Tensor | None
    addend: Tensor | None  # Goes onto the output, or in backward onto the first input's gradient.
    kept: Tensor  # What forward leaves for backward, beside the inputs. It is empty if there is nothing.
    statistics: Tensor  # Likewise, but in float32.
    settings: tuple[Any, ...]
    dtype: torch.dtype
    shards: Shards


class Engine(Protocol):
    """The module `engine` of a fused backend."""

    def launch(self, op: str, run: Launch) -> None: ...

    def kept_shapes(self, op: str, inputs: Sequence[Any], settings: Sequence[Any]) -> Shapes:
        """Of `kept` and `statistics`, in training."""

    def fresh(self, x: Tensor) -> Tensor:
        """Prepare a tensor that has just been allocated."""


@functools.cache
def _engine(backend: str) -> Engine:
    module: Any = importlib.import_module(f"foldspeed.ops.{backend}.engine")  # Late, as Triton may not be installed.
    return module


def _launch(engine: Engine, op: str, run: Launch) -> None:
    """Most calls pass by torch's dispatcher, so the profiler has to be told of them."""
    if not torch.autograd._profiler_enabled():
        return engine.launch(op, run)
    with torch.profiler.record_function(f"foldspeed::{op}{'_backward' * run.backward}"):
        return engine.launch(op, run)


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
    `training`, the compute dtype, the backend and the settings. Forward returns the result, `kept` and `statistics`.
    Backward reads those two, and recomputes the rest from the inputs.
    """

    def __init__(self, name: str, inputs: str, settings: str, allocate: Callable[..., Tensor]) -> None:
        self.name, self.names, self.allocate = name, inputs.split(), allocate
        self.count = len(self.names)
        tensors = ", ".join(f"Tensor? {name}" for name in (*self.names, "scale", "base"))
        arguments = f"{tensors}, bool adds_input, bool training, ScalarType dtype, str backend"
        arguments += f", {settings}" if settings else ""
        self.forward_op = torch.library.custom_op(
            f"foldspeed::{name}", self.forward, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor, Tensor)"
        )
        self.backward_op = torch.library.custom_op(
            f"foldspeed::{name}_backward",
            self.backward,
            mutates_args=(),
            schema=f"(Tensor grad, bool[] wanted, Tensor kept, Tensor statistics, {arguments}) -> Tensor[]",
        )
        self.forward_op.register_fake(lambda *arguments: (self._output(arguments), *self._kept(arguments)))
        self.backward_op.register_fake(lambda _, wanted, __, ___, *arguments: self._gradients(wanted, arguments))
        self.forward_op.register_autograd(
            lambda ctx, grad, *_: self.differentiate(ctx, grad, ctx.needs_input_grad, self.backward_op),
            setup_context=lambda ctx, inputs, output: self.remember(ctx, inputs, output[1:]),
        )

    def _output(self, arguments: Sequence[Any]) -> Tensor:
        base = arguments[self.count + 1]
        return self.allocate(*arguments[: self.count]) if base is None else empty_like(base)

    def _kept(self, arguments: Sequence[Any]) -> tuple[Tensor, Tensor]:
        inputs, (training, dtype, backend, *settings) = arguments[: self.count], arguments[self.count + 3 :]
        kept, statistics = _engine(backend).kept_shapes(self.name, inputs, settings) if training else NOTHING_KEPT
        return inputs[0].new_empty(kept, dtype=dtype), inputs[0].new_empty(statistics, dtype=torch.float32)

    def _gradients(self, wanted: list[bool], arguments: Sequence[Any]) -> list[Tensor]:
        return [empty_like(x) for x, want in zip(arguments, wanted, strict=False) if want]

    def forward(self, *arguments: Any, out: Tensor | None = None, shards: Shards = WHOLE) -> tuple[Tensor, ...]:
        inputs = [Variable(_readable(x)) for x in arguments[: self.count]]
        scale, base, adds_input, _, dtype, backend, *settings = arguments[self.count :]
        engine = _engine(backend)
        out = engine.fresh(self._output(arguments)) if out is None else out
        scale = None if scale is None else _readable(scale.expand_as(out))
        addend = inputs[0].value if adds_input else _readable(base)
        kept, statistics = map(engine.fresh, self._kept(arguments))
        run = Launch(False, inputs, Variable(out), scale, addend, kept, statistics, tuple(settings), dtype, shards)
        _launch(engine, self.name, run)
        return out, kept, statistics

    def backward(
        self,
        grad: Tensor,
        wanted: list[bool],
        kept: Tensor,
        statistics: Tensor,
        *arguments: Any,
        shards: Shards = WHOLE,
    ) -> list[Tensor]:
        scale, _, adds_input, _, dtype, backend, *settings = arguments[self.count :]
        engine, out = _engine(backend), Variable(None, _readable(grad))
        gradients = [engine.fresh(x) for x in self._gradients(wanted, arguments)]
        remaining = iter(gradients)
        inputs = [
            Variable(_readable(x), next(remaining) if want else None)
            for x, want in zip(arguments, wanted, strict=False)
        ]
        scale = None if scale is None else _readable(scale.expand_as(grad))
        addend = out.grad if adds_input else None
        run = Launch(True, inputs, out, scale, addend, kept, statistics, tuple(settings), dtype, shards)
        _launch(engine, self.name, run)
        return gradients

    def remember(self, ctx: Any, arguments: Sequence[Any], kept: Sequence[Tensor]) -> None:
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)  # Or autograd would make zeros as large as `kept`.
        ctx.save_for_backward(*kept, *arguments[: self.count + 1])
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
        backend: str,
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
        arguments = (*inputs, scale, None if adds_input else base, adds_input, training, dtype, backend, *settings)
        is_direct = not is_watched() and all(x is None or is_plain(x) for x in (*inputs, scale, base))
        if is_direct and base is not None and may_overwrite(residual):
            torch.autograd.graph.increment_version(base)
            return self.forward(*arguments, out=base, shards=shards)[0]
        if is_direct and not torch.is_grad_enabled():
            return self.forward(*arguments, shards=shards)[0]
        if is_direct or shards.size > 1:
            return _Direct.apply(self, shards, *arguments)[0]
        return self.forward_op(*arguments)[0]


class _Direct(torch.autograd.Function):
    """The same op without torch's dispatcher, which costs as much as a small kernel and has no room for `Shards`."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, shards: Shards, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.operator, ctx.shards = operator, shards
        results = operator.forward(*arguments, shards=shards)
        operator.remember(ctx, arguments, results[1:])
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        def backward(*arguments: Any) -> list[Tensor]:
            if ctx.shards.size == 1 and (is_watched() or grad is None or not is_plain(grad)):
                return ctx.operator.backward_op(*arguments)
            return ctx.operator.backward(*arguments, shards=ctx.shards)

        return None, None, *ctx.operator.differentiate(ctx, grad, ctx.needs_input_grad[2:], backward)
