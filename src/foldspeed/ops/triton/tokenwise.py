"""The ops that take each token by itself."""

from collections.abc import Callable, Sequence

from torch import Tensor

from foldspeed.ops.arguments import Variable
from foldspeed.ops.operator import Launch
from foldspeed.ops.triton.kernels import transition as kernels
from foldspeed.ops.triton.launching import Call
from foldspeed.ops.triton.steps import WIDEST_SPAN, Epilogue, Steps, band_of, bands, layers_of
from foldspeed.ops.triton.views import block_for, cdiv, padded, planes, tokens


def pair_bias(steps: Steps, run: Launch) -> None:
    _to_planes(steps, run, None, run.inputs[1:], lambda out: out)


def outer_operands(steps: Steps, run: Launch) -> None:
    _to_planes(steps, run, run.inputs[1].value, run.inputs[2:], lambda out: out.transpose(0, 1))


def _to_planes(
    steps: Steps, run: Launch, mask: Tensor | None, weights: Sequence[Variable], by_channel: Callable[[Tensor], Tensor]
) -> None:
    x, (eps,), (norm, *layers), result = run.inputs[0], run.settings, layers_of(weights), run.out[run.backward]
    assert x.value is not None and result is not None
    (height, n, width), layer, result = x.value.shape, steps.packed(*layers), by_channel(result)
    if not run.backward:
        steps.project(planes(result), x.value, norm, layer, eps, mask=mask)
        return
    outputs = len(result)
    for rows in bands(height, n * (outputs + 2 * width) * steps.dtype.itemsize):
        own = band_of(x.value, rows)
        grad = steps.empty(len(own), n, padded(outputs, 8))[..., :outputs]
        normed = steps.project_backward(grad, planes(result[:, rows]), own, norm, layer, eps, mask=band_of(mask, rows))
        steps.add_weight_gradients(layers, grad, normed)
        if x.grad is not None or norm.learns:
            steps.input_backward(x, rows, grad @ layer.weight, norm, eps, None)


def transition(steps: Steps, run: Launch) -> None:
    (x, *weights), (eps,) = run.inputs, run.settings
    norm, expand, swish, contract = layers_of(weights)
    assert x.value is not None
    (height, n, width), hidden, outputs = x.value.shape, expand.outputs, contract.outputs
    into = steps.packed(expand, swish)
    halves = (into.outputs(slice(hidden)), into.outputs(slice(hidden, None))) if swish.outputs else (into, None)
    layers, size = (norm.values, *halves, steps.packed(contract)), steps.size(width, outputs)
    widths, most = {"WIDTH": width, "HIDDEN": hidden, "OUTPUTS": outputs}, (hidden, max(width, outputs))

    def forward(own: Tensor, end: Epilogue) -> None:
        span = min(block_for(outputs), WIDEST_SPAN)
        arguments = (tokens(end.out), tokens(end.apart_from(own)), *layers, tokens(end.scale), tokens(end.addend))
        call = Call(
            kernels.transition,
            size,
            lambda tile: len(own) * cdiv(n, tile.m) * cdiv(outputs, span),
            (*arguments, eps, len(own), n),
            widths | {"SPAN": span},
            most,
        )
        steps(call, len(own) * n)

    def backward(own: Tensor, end: Epilogue, rows: slice) -> None:
        d_first, d_update, units, normed = (
            steps.empty(len(own), n, channels) for channels in (len(into.weight), outputs, hidden, width)
        )
        results = (d_first, d_first[..., hidden:] if swish.outputs else None, d_update, units, normed)
        call = Call(
            kernels.transition_backward,
            size,
            lambda tile: len(own) * cdiv(n, tile.m),
            (*map(tokens, (*results, end.out, own)), *layers, tokens(end.scale), eps, len(own), n),
            dict(widths),
            most,
        )
        steps(call, len(own) * n)
        steps.add_weight_gradients([contract], d_update, units)
        steps.add_weight_gradients([expand, swish], d_first, normed)
        if x.grad is not None or norm.learns:
            steps.input_backward(x, rows, d_first @ into.weight, norm, eps, end.addend)

    per_token = len(into.weight) + hidden + outputs + 2 * width if run.backward else outputs
    for rows in bands(height, n * per_token * steps.dtype.itemsize):
        own, end = band_of(x.value, rows), Epilogue.of(run, rows)
        backward(own, end, rows) if run.backward else forward(own, end)
