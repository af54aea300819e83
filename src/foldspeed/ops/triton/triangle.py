"""Triangle multiplication: one kernel writes both operands as planes, torch's `bmm` multiplies, one kernel finishes.

Planes are padded with zeros, as `bmm` is fastest on sizes that 8 divides. Prediction makes the operands of a long chain
a group of channels at a time. Training keeps them and their product.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.ops.arguments import Affine, Variable
from foldspeed.ops.operator import Launch
from foldspeed.ops.shards import channel_groups
from foldspeed.ops.triton import steps as limits
from foldspeed.ops.triton.kernels import triangle
from foldspeed.ops.triton.launching import Call
from foldspeed.ops.triton.steps import WIDEST_SPAN, Epilogue, Layer, Steps, band_of, bands, layers_of
from foldspeed.ops.triton.views import block_for, cdiv, padded, planes, tokens


def triangle_multiplication(steps: Steps, run: Launch) -> None:
    (_Backward if run.backward else _Forward)(steps, run).launch()


class _Triangle:
    """With the setting `turned`, all tensors come transposed, so that the kernels walk memory in order."""

    def __init__(self, steps: Steps, run: Launch) -> None:
        (x, mask, *weights), (self.eps, self.turned) = run.inputs, run.settings
        assert x.value is not None
        self.steps, self.run, self.x, self.mask = steps, run, x.value, mask.value
        self.norm, left, left_gate, right, right_gate, self.product_norm, self.output, self.gate = layers_of(weights)
        self.sides, self.hidden = (left, right), left.outputs
        gates = (left_gate, right_gate) if left_gate.outputs or right_gate.outputs else ()
        self.side_gates = [gate if gate.outputs else self._open_gate() for gate in gates]
        self.own, self.n = self.x.shape[1::-1] if self.turned else self.x.shape[:2]
        self.plane = padded(len(self.x)), padded(self.x.shape[1])
        self.groups = channel_groups(self.hidden, self.n, steps.dtype.itemsize, run.shards.size, limits.WORKSPACE // 2)
        self.last_layers = steps.packed(self.output), steps.packed(self.gate) if self.gate.outputs else None
        self.widths = {"WIDTH": self.x.shape[2], "HIDDEN": self.hidden, "OUTPUTS": self.output.outputs}

    def first_layers(self, channels: slice | None = None) -> tuple[Affine, Affine | None]:
        """Both sides as one layer, and its gate."""
        layers = [layer if channels is None else layer.part(channels) for layer in (*self.sides, *self.side_gates)]
        return self.steps.packed(*layers[:2]), self.steps.packed(*layers[2:]) if self.side_gates else None

    def _open_gate(self) -> Layer:
        """For a side that has none while the other has."""
        weight = torch.zeros_like(self.sides[0].values.weight)
        return Layer(Variable(weight), Variable(weight.new_full([self.hidden], torch.inf)))

    def upright(self, x: Tensor) -> Tensor:
        return x.mT if self.turned else x

    def gathered(self, right: Tensor) -> Tensor:
        """Upright, with the rows of all shards."""
        if self.run.shards.size == 1:
            return self.upright(right)
        whole = self.run.shards.gather(self.upright(right)[:, : self.own], 1, self.n)
        return F.pad(whole, (0, 0, 0, padded(self.n) - self.n))

    def multiply(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Upright `a` and `b` -> `out` as it is stored."""
        torch.bmm(*((b.mT, a.mT) if self.turned else (a, b)), out=out)


class _Forward(_Triangle):
    def launch(self) -> None:
        steps, kept = self.steps, self.run.kept
        if kept.numel():
            left, right, product = kept
            self._project(kept[:2].flatten(0, 1))
            for group in self.groups:
                self.multiply(self.upright(left[group]), self.gathered(right[group]).mT, product[group])
        else:
            product = steps.empty(self.hidden, *self.plane)
            for group in self.groups:
                both = steps.empty(2 * (group.stop - group.start), *self.plane)
                self._project(both, group if len(self.groups) > 1 else None)
                left, right = both.chunk(2)
                self.multiply(self.upright(left), self.gathered(right).mT, product[group])
                del both, left, right
        for rows in bands(len(self.x), self.x.shape[1:].numel() * self.x.itemsize):
            self._finish(product[:, rows], band_of(self.x, rows), Epilogue.of(self.run, rows))

    def _project(self, both: Tensor, channels: slice | None = None) -> None:
        layer, gate = self.first_layers(channels)
        self.steps.project(planes(both), self.x, self.norm, layer, self.eps, gate, self.mask)

    def _finish(self, product: Tensor, x: Tensor, end: Epilogue) -> None:
        (rows, n, outputs), read = end.out.shape, (self.x.shape[2], self.hidden)
        span = min(block_for(outputs), WIDEST_SPAN)
        arguments: tuple[object, ...] = (tokens(end.out), tokens(end.apart_from(x)), planes(product), self.norm.values)
        arguments += (self.product_norm.values, *self.last_layers, tokens(end.scale), tokens(end.addend))
        call = Call(
            triangle.triangle_output,
            self.steps.size(outputs, *read),
            lambda tile: rows * cdiv(n, tile.m) * cdiv(outputs, span),
            (*arguments, self.eps, rows, n),
            self.widths | {"SPAN": span},
            (span, max(read)),
        )
        self.steps(call, rows * n)


class _Backward(_Triangle):
    def launch(self) -> None:
        steps, run, hidden, (height, n, width) = self.steps, self.run, self.hidden, self.x.shape
        left, right, product = run.kept
        # The gradients of what the layers on the normed input give: the two sides, their gates, and the last gate.
        layer, gate = self.first_layers()
        before = hidden * (2 + len(self.side_gates))
        d_first = steps.empty(height, n, before + self.gate.outputs)

        d_product = self._through_output(product, d_first[..., before:] if self.gate.outputs else None)
        d_both = steps.empty(2 * hidden, *self.plane)
        d_left, d_right = d_both.chunk(2)
        for group in self.groups:
            d_some = self.upright(d_product[group])
            self.multiply(d_some, self.gathered(right[group]), d_left[group])
            if run.shards.size == 1:
                self.multiply(d_some.mT, self.upright(left[group]), d_right[group])
            else:
                whole = d_some.mT @ self.upright(left[group])
                self.upright(d_right[group])[:, : self.own] = run.shards.scatter_sum(whole[:, : self.n], 1)
        del d_product

        normed = steps.project_backward(d_first, planes(d_both), self.x, self.norm, layer, self.eps, gate, self.mask)
        del d_both, d_left, d_right
        steps.add_weight_gradients([*self.sides, *self.side_gates, self.gate], d_first, normed)
        if (x := run.inputs[0]).grad is not None or self.norm.learns:
            weight = torch.cat([each.weight for each in (layer, gate, self.last_layers[1]) if each is not None])
            d_normed = torch.mm(d_first.flatten(0, 1), weight, out=normed.view(-1, width)).view_as(normed)
            steps.input_backward(x, slice(0, height), d_normed, self.norm, self.eps, run.addend)

    def _through_output(self, product: Tensor, d_gate: Tensor | None) -> Tensor:
        """-> the gradient of the product."""
        steps, grad, read = self.steps, self.run.out.grad, (self.x.shape[2], self.hidden)
        assert grad is not None
        rows, n, outputs = grad.shape
        d_update, edges = steps.empty(*grad.shape), steps.empty(rows, n, self.hidden)
        arguments: tuple[object, ...] = (
            tokens(d_update),
            tokens(d_gate),
            tokens(edges),
            tokens(grad),
            tokens(self.x),
            planes(product),
        )
        arguments += (self.norm.values, self.product_norm.values, *self.last_layers, tokens(self.run.scale))
        call = Call(
            triangle.triangle_output_backward,
            steps.size(*read),
            lambda tile: rows * cdiv(n, tile.m),
            (*arguments, self.eps, rows, n),
            dict(self.widths),
            (outputs, max(read)),
        )
        steps(call, rows * n)
        steps.add_weight_gradients([self.output], d_update, edges)
        d_product, d_edges = torch.empty_like(product), d_update @ self.last_layers[0].weight
        steps.norm_backward(planes(d_product), d_edges, planes(product), self.product_norm, self.eps)
        return d_product
