"""Triangle multiplication from its three kernels, a group of channels at a time."""

import torch
from torch import Tensor

from foldspeed.ops.native.library import Variable
from foldspeed.ops.native.operator import Launch, empty_like
from foldspeed.ops.shards import channel_groups


def _part(variable: Variable, group: slice) -> Variable:
    return Variable(*(None if x is None else x[group] for x in variable))


def launch(run: Launch) -> None:
    x, mask, *weights = run.inputs
    norm, left, right, after = weights[:2], weights[2:6], weights[6:10], weights[10:]
    assert x.value is not None and left[0].value is not None
    (rows, n, _), channels, shards, call = x.value.shape, len(left[0].value), run.shards, run.build.call
    groups = channel_groups(channels, n, run.dtype.itemsize, shards.size)

    def planes(group: slice, height: int = rows) -> Tensor:
        return run.build.fresh(torch.empty(group.stop - group.start, height, n, dtype=run.dtype, device="cpu"))

    def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        call("bmm", False, a, b, out)
        return out

    def sides(group: slice, a: Variable, b: Variable) -> list[Variable]:
        return [*(_part(w, group) for w in left), a, *(_part(w, group) for w in right), b]

    product, kept = planes(slice(0, channels)), []
    for group in groups:
        a, b = planes(group), planes(group)
        call("project", False, x, mask, *norm, *sides(group, Variable(a), Variable(b)), None, *run.settings)
        multiply(a, shards.gather(b, 1, n).mT, product[group])
        if run.backward:
            kept.append((a, b))
        del a, b

    # The groups add to the input's gradient in turn, which many roundings to bfloat16 would blur.
    total = x.grad
    if total is not None and total.dtype != torch.float32 and len(groups) > 1:
        total = run.build.fresh(torch.empty_like(total, dtype=torch.float32))
    so_far, in_place = Variable(x.value, total), Variable(product, product if run.backward else None)
    call(
        "triangle_output", run.backward, so_far, in_place, *norm, *after, run.out, run.scale, run.addend, *run.settings
    )
    if not run.backward:
        return

    more = [Variable(w.value, None if w.grad is None else empty_like(w.grad)) for w in norm]
    for group in groups:
        a, b = kept.pop(0)
        da = multiply(product[group], shards.gather(b, 1, n), planes(group))
        db = shards.scatter_sum(multiply(product[group].mT, a, b if rows == n else planes(group, n)), 1)
        gradients = sides(group, Variable(None, da), Variable(None, db))
        call("project", True, so_far, mask, *more, *gradients, total, *run.settings)
        for w, extra in zip(norm, more, strict=True):
            if w.grad is not None and extra.grad is not None:
                w.grad.add_(extra.grad)
    if x.grad is not None and total is not None and total is not x.grad:
        x.grad.copy_(total)
