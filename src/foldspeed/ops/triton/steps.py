"""The steps that the ops are put together from: each is one kernel, with its arguments.

An op goes through its rows in bands, so that its temporaries are bounded. Activations are [rows, n, channels].
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldspeed.ops.arguments import Affine, Variable
from foldspeed.ops.operator import Launch
from foldspeed.ops.triton.kernels import gradients, projections
from foldspeed.ops.triton.launching import Call, Launcher
from foldspeed.ops.triton.views import Planes, Tokens, block_for, cdiv, per_token, tokens

WORKSPACE = 2**30  # Bytes of temporaries for one band.
WIDEST_SPAN = 256  # Outputs that one program can hold.
_PROGRAMS = 264  # Enough to fill a large GPU. It is the same on all, so that sums are split alike.


class Layer(NamedTuple):
    """The parameters of a norm or of a linear layer, with their gradients."""

    weight: Variable
    bias: Variable

    @property
    def outputs(self) -> int:
        return 0 if self.weight.value is None else len(self.weight.value)

    @property
    def values(self) -> Affine:
        assert self.weight.value is not None
        return Affine(self.weight.value, self.bias.value)

    @property
    def learns(self) -> bool:
        return self.weight.grad is not None or self.bias.grad is not None

    def part(self, outputs: slice) -> "Layer":
        """Without the gradients."""
        return Layer(*(Variable(None if x.value is None else x.value[outputs]) for x in self))


def layers_of(variables: Sequence[Variable]) -> list[Layer]:
    """With their gradients zeroed, as each band adds to them."""
    if wanted := [x.grad for x in variables if x.grad is not None]:
        torch._foreach_zero_(wanted)
    return [Layer(*pair) for pair in zip(variables[::2], variables[1::2], strict=True)]


def bands(rows: int, bytes_per_row: int) -> Iterator[slice]:
    count = min(rows, cdiv(rows * bytes_per_row, WORKSPACE))
    return (slice(rows * i // count, rows * (i + 1) // count) for i in range(count))


def band_of(x: Any, rows: slice) -> Any:
    return x if x is None or rows.stop - rows.start == len(x) else x[rows]


class Epilogue(NamedTuple):
    """A band of the result, or in backward of its gradient, and what goes with it."""

    out: Tensor
    scale: Tensor | None
    addend: Tensor | None

    @classmethod
    def of(cls, run: Launch, rows: slice) -> "Epilogue":
        return cls(*(band_of(x, rows) for x in (run.out[run.backward], run.scale, run.addend)))

    def apart_from(self, x: Tensor) -> Tensor:
        """`x`, or a copy if one program would overwrite tokens that another has yet to read."""
        return x.clone() if self.out.shape[-1] > WIDEST_SPAN and self.out.data_ptr() == x.data_ptr() else x


class Steps(Launcher):
    def packed(self, *layers: Layer) -> Affine:
        """One layer with the outputs of all that are there, and its weight in the compute dtype."""
        weights, biases = zip(*(layer.values for layer in layers if layer.outputs), strict=True)
        if len(weights) == 1:
            return Affine(weights[0].to(self.dtype).contiguous(), biases[0])
        weight = torch.cat(weights).to(self.dtype).contiguous()
        if all(x is None for x in biases):
            return Affine(weight)
        if any(x is None for x in biases):
            zeros = {size: self.floats(size).zero_() for size in {len(w) for w in weights}}
            biases = tuple(zeros[len(w)] if x is None else x for w, x in zip(weights, biases, strict=True))
        return Affine(weight, torch.cat(biases))

    def project(
        self,
        out: Tokens | Planes,
        x: Tensor,
        norm: Layer,
        layer: Affine,
        eps: float,
        gate: Affine | None = None,
        mask: Tensor | None = None,
        normed: Tensor | None = None,
    ) -> None:
        """Planes may have more rows than `x`, and get zeros there."""
        (rows, n, width), outputs = x.shape, len(layer.weight)
        height = out.data.shape[1] if isinstance(out, Planes) else rows
        arguments = (out, tokens(x), norm.values, layer, gate, tokens(normed), *per_token(mask), eps, rows, n)
        call = Call(
            projections.project,
            self.size(width),
            lambda tile: height * cdiv(n, tile.m),
            arguments,
            {"WIDTH": width, "OUTPUTS": outputs},
            (outputs, width),
        )
        self(call, rows * n)

    def project_backward(
        self,
        results: Tensor,
        grad: Planes,
        x: Tensor,
        norm: Layer,
        layer: Affine,
        eps: float,
        gate: Affine | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Fill `results` with the gradients of the layer's outputs, then of the gate's. -> the normed `x`."""
        (rows, n, width), outputs, normed = x.shape, len(layer.weight), self.empty(*x.shape)
        of_gate = None if gate is None else tokens(results[..., outputs:])
        arguments = (tokens(results), of_gate, grad, tokens(x), norm.values, layer, gate, tokens(normed))
        call = Call(
            projections.project_backward,
            self.size(width),
            lambda tile: rows * cdiv(n, tile.m),
            (*arguments, *per_token(mask), eps, rows, n),
            {"WIDTH": width, "OUTPUTS": outputs},
            (outputs, width),
        )
        self(call, rows * n)
        return normed

    def finish(
        self,
        end: Epilogue,
        core: Tokens,
        layer: Affine,
        gate: Tensor | None = None,
        divisor: Tensor | None = None,
        run: int = 1,
    ) -> None:
        (rows, n, width), inputs = end.out.shape, layer.weight.shape[1]
        arguments = (tokens(end.out), core, tokens(gate), layer, tokens(end.scale), tokens(end.addend))
        call = Call(
            projections.finish,
            self.size(width),
            lambda tile: rows * cdiv(n, tile.m) * cdiv(width, tile.n),
            (*arguments, *per_token(divisor), rows, n),
            {"WIDTH": width, "INPUTS": inputs, "RUN": run},
            (width, inputs),
        )
        self(call, rows * n)

    def finish_backward(
        self,
        d_core: Tokens,
        end: Epilogue,
        core: Tokens,
        output: Layer,
        layer: Affine,
        gate: Tensor | None = None,
        d_gate: Tensor | None = None,
        divisor: Tensor | None = None,
        run: int = 1,
    ) -> None:
        """It adds to the gradients of `output`, of which `layer` is the packed form."""
        (rows, n, width), inputs = end.out.shape, layer.weight.shape[1]
        d_layer, gated = self.empty(rows, n, width), None if gate is None else self.empty(rows, n, inputs)
        results = (d_core, tokens(d_gate), tokens(d_layer), tokens(gated))
        arguments = (tokens(end.out), None if gate is None else core, tokens(gate), layer, tokens(end.scale))
        call = Call(
            projections.finish_backward,
            self.size(width),
            lambda tile: rows * cdiv(n, tile.m),
            (*results, *arguments, *per_token(divisor), rows, n),
            {"WIDTH": width, "INPUTS": inputs, "RUN": run},
            (inputs, width),
        )
        self(call, rows * n)
        self.add_weight_gradients([output], d_layer, core if gated is None else gated, run)

    def add_weight_gradients(self, layers: Sequence[Layer], grad: Tensor, x: Tensor | Tokens, run: int = 1) -> None:
        """Of linear layers that all took `x`. `grad` is that of their outputs, side by side."""
        layers = [layer for layer in layers if layer.outputs]
        if not any(layer.learns for layer in layers):
            return
        if isinstance(x, Tensor):  # Both are our own, so their tokens make one long row, with no partial tiles between.
            grad, x = grad.flatten(0, 1)[None], tokens(x.flatten(0, 1)[None])
        (rows, n, _), inputs = grad.shape, layers[0].values.weight.shape[1]
        sizes, bias = [layer.outputs for layer in layers], any(layer.bias.grad is not None for layer in layers)
        outputs = sum(sizes)
        splits = max(1, min(cdiv(rows * n, 128), _PROGRAMS // (cdiv(outputs, 128) * cdiv(inputs, 128))))
        shares = self.floats(splits, outputs * (inputs + bias))
        call = Call(
            gradients.weight_gradient,
            self.size(1),
            lambda tile: splits * cdiv(outputs, tile.n) * cdiv(inputs, tile.k),
            (shares, tokens(grad), x, rows, n, splits),
            {"OUTPUTS": outputs, "INPUTS": inputs, "RUN": run, "BIAS": int(bias)},
            (outputs, inputs),
        )
        self(call, rows * n)
        parts = shares.sum(0).split([size * inputs for size in sizes] + sizes * bias)
        _add([layer.weight for layer in layers] + [layer.bias for layer in layers] * bias, parts)

    def norm_backward(
        self,
        d_x: Tokens | Planes | None,
        grad: Tensor,
        x: Tokens | Planes,
        norm: Layer,
        eps: float,
        addend: Tensor | None = None,
    ) -> None:
        """`grad` is that of the normed `x`. It adds to the gradients of the norm."""
        rows, n, width = grad.shape
        height = d_x.data.shape[1] if isinstance(d_x, Planes) else rows
        channels = block_for(width)
        count = max(16, min(64, (8192 if isinstance(x, Planes) else 4096) // channels))
        programs = height * cdiv(n, count)
        shares = self.floats(programs, 2, width) if norm.learns else None
        call = Call(
            gradients.norm_backward,
            "general" if channels * count > 8192 else "wide" if channels * count > 4096 else "narrow",
            lambda _: programs,
            (d_x, shares, tokens(grad), x, norm.values, tokens(addend), eps, rows, n),
            {"WIDTH": width, "TOKENS": count, "CHANNELS": channels},
        )
        self(call, rows * n)
        if shares is not None:
            _add(norm, shares.sum(0).unbind())

    def input_backward(
        self, x: Variable, rows: slice, grad: Tensor, norm: Layer, eps: float, addend: Tensor | None
    ) -> None:
        """The end of an op's backward, on a band of its input."""
        self.norm_backward(tokens(band_of(x.grad, rows)), grad, tokens(band_of(x.value, rows)), norm, eps, addend)


def _add(variables: Sequence[Variable], parts: Sequence[Tensor]) -> None:
    wanted = [(x.grad, part.view_as(x.grad)) for x, part in zip(variables, parts, strict=True) if x.grad is not None]
    torch._foreach_add_(*map(list, zip(*wanted, strict=True)))
