"""The three ops of attention. Training keeps the core's result and its softmax's statistics, and recomputes q, k, v."""

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.ops.operator import Launch
from foldspeed.ops.triton.core import Bias, Core
from foldspeed.ops.triton.steps import Epilogue, Steps, band_of, bands, layers_of
from foldspeed.ops.triton.views import tokens


def attention(steps: Steps, run: Launch) -> None:
    *operands, given_bias, mask, offsets = run.inputs
    (heads, factor), additive = run.settings, offsets.value is not None
    q, k, v = (x.value.to(steps.dtype) for x in operands if x.value is not None)
    bias = Bias.of(*given_bias, run.backward)
    core = Core(steps, q, k, v, heads, bias, offsets.value if additive else mask.value, factor, additive)
    if run.out.value is not None:
        training = bool(run.kept.numel())
        core.forward(run.kept if training else run.out.value, run.statistics if training else None)
        if training:
            run.out.value.copy_(run.kept)
        return

    assert run.out.grad is not None
    d_q, d_k, d_v = (
        torch.empty_like(y) if x.grad is None else x.grad for x, y in zip(operands, (q, k, v), strict=True)
    )
    grad = run.out.grad.to(steps.dtype)
    d_mask = core.backward(d_q, d_k, d_v, run.kept, grad, run.statistics, offsets.grad is not None)
    for wanted, found in ((given_bias.grad, bias.grad), (offsets.grad, d_mask)):
        if wanted is not None and found is not None:
            wanted.copy_(found)


def gated_attention(steps: Steps, run: Launch) -> None:
    (x, mask, given_bias, *weights), (heads, eps) = run.inputs, run.settings
    norm, *first, output = layers_of(weights)
    assert x.value is not None
    (height, n, width), hidden, training = x.value.shape, first[0].outputs, bool(run.kept.numel())
    into, out_of, bias = steps.packed(*first), steps.packed(output), Bias.of(*given_bias, run.backward)
    wide = len(into.weight)

    per_token = 2 * wide + 2 * hidden + 3 * width if run.backward else wide + hidden
    for rows in bands(height, n * per_token * steps.dtype.itemsize):
        own, end = band_of(x.value, rows), Epilogue.of(run, rows)
        projected, normed = steps.empty(len(own), n, wide), steps.empty(*own.shape) if run.backward else None
        steps.project(tokens(projected), own, norm, into, eps, normed=normed)
        q, k, v, *gate = projected.split(hidden, -1)
        core = Core(steps, q, k, v, heads, bias, band_of(mask.value, rows))
        attended = band_of(run.kept, rows) if training else steps.empty(*q.shape)
        statistics = band_of(run.statistics, rows) if training else None
        if normed is None:
            core.forward(attended, statistics)
            steps.finish(end, tokens(attended), out_of, *gate)
            continue

        assert statistics is not None
        d_projected, d_attended = torch.empty_like(projected), torch.empty_like(attended)
        d_q, d_k, d_v, *d_gate = d_projected.split(hidden, -1)
        steps.finish_backward(tokens(d_attended), end, tokens(attended), output, out_of, *gate, *d_gate)
        core.backward(d_q, d_k, d_v, attended, d_attended, statistics)
        steps.add_weight_gradients(first, d_projected, normed)
        if x.grad is not None or norm.learns:
            steps.input_backward(x, rows, d_projected @ into.weight, norm, eps, end.addend)
    if given_bias.grad is not None and bias.grad is not None:
        given_bias.grad.copy_(bias.grad)


def global_attention(steps: Steps, run: Launch) -> None:
    """The heads share their keys and values, so they are the queries of a single head. Backward recomputes it all."""
    (x, mask, _, *weights), (heads, eps) = run.inputs, run.settings
    norm, query, *first, output = layers_of(weights)
    assert x.value is not None
    (height, n, width), hidden = x.value.shape, query.outputs
    into, out_of, sizes = (
        steps.packed(*first),
        steps.packed(output),
        [layer.outputs for layer in first if layer.outputs],
    )
    wide = len(into.weight)

    per_token = 2 * wide + 2 * hidden + 4 * width if run.backward else wide + 2 * width
    for rows in bands(height, n * per_token * steps.dtype.itemsize):
        own, own_mask, end = band_of(x.value, rows), band_of(mask.value, rows), Epilogue.of(run, rows)
        projected, normed = steps.empty(len(own), n, wide), steps.empty(*own.shape)
        steps.project(tokens(projected), own, norm, into, eps, normed=normed)
        k, v, *gate = projected.split(sizes, -1)
        counted = normed.new_ones(len(own), n, 1) if own_mask is None else own_mask[..., None].to(steps.dtype)
        count = counted.sum(1, dtype=torch.float32) + 1e-10
        mean = (normed * counted).sum(1, dtype=torch.float32) / count
        q = F.linear(mean, *query.values).to(steps.dtype).view(len(own), heads, -1)
        core, attended = Core(steps, q, k, v, 1, Bias(), own_mask), torch.empty_like(q)
        statistics = steps.floats(len(own), 1, 2, heads)
        core.forward(attended, statistics)
        at_every_token = tokens(attended.view(len(own), 1, hidden))._replace(column=0)
        if not run.backward:
            steps.finish(end, at_every_token, out_of, *gate)
            continue

        d_projected, d_each, d_q = torch.empty_like(projected), steps.empty(len(own), n, hidden), torch.empty_like(q)
        d_k, d_v, *d_gate = d_projected.split(sizes, -1)
        steps.finish_backward(tokens(d_each), end, at_every_token, output, out_of, *gate, *d_gate)
        core.backward(d_q, d_k, d_v, attended, d_each.sum(1).view_as(q), statistics)
        d_query: Tensor = d_q.flatten(1).float()
        if query.weight.grad is not None:
            query.weight.grad.addmm_(d_query.T, mean)
        if query.bias.grad is not None:
            query.bias.grad.add_(d_query.sum(0))
        steps.add_weight_gradients(first, d_projected, normed)
        if x.grad is not None or norm.learns:
            through_mean = (d_query @ query.values.weight / count)[:, None]
            d_normed = (d_projected @ into.weight).addcmul_(counted, through_mean)
            steps.input_backward(x, rows, d_normed, norm, eps, end.addend)
