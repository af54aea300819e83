"""Triangle multiplication from its three kernels.

In prediction the product overwrites the left operand, and the right one is made and gathered a group of channels at a
time. Training keeps both operands and the product, whose recomputation would be a sixth of the op's work.
"""

import torch
from torch import Tensor

from foldspeed.ops.arguments import Variable
from foldspeed.ops.native.library import Build
from foldspeed.ops.operator import Launch
from foldspeed.ops.shards import channel_groups

_NO_SIDE = [Variable()] * 5


def launch(build: Build, run: Launch) -> None:
    """With the setting `turned`, all tensors come transposed, so that the kernels walk memory in order."""
    (x, mask, *weights), (eps, turned) = run.inputs, run.settings
    norm, left, right, after = weights[:2], weights[2:6], weights[6:10], weights[10:]
    assert x.value is not None and left[0].value is not None
    (height, width, _), channels, shards, call = x.value.shape, len(left[0].value), run.shards, build.call
    n = height if turned else width
    groups = channel_groups(channels, n, run.dtype.itemsize, shards.size)

    def planes(count: int = channels) -> Tensor:
        return build.fresh(torch.empty(count, height, width, dtype=run.dtype, device="cpu"))

    def upright(planes: Tensor) -> Tensor:
        return planes.mT if turned else planes

    def multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
        call("bmm", False, a, b, out)

    def project(backward: bool, first: list[Variable], second: list[Variable], addend: Tensor | None = None) -> None:
        call("project", backward, x, mask, *norm, *first, *second, addend, eps)

    def finish(product: Variable) -> None:
        call("triangle_output", run.backward, x, product, *norm, *after, run.out, run.scale, run.addend, eps)

    if not (run.backward or len(run.kept)):
        a = planes()
        some_b = planes(max(group.stop - group.start for group in groups))
        for group in groups:
            b = some_b[: group.stop - group.start]
            some_right = [Variable(None if w.value is None else w.value[group]) for w in right]
            project(False, [*some_right, Variable(b)], _NO_SIDE if group.start else [*left, Variable(a)])
            multiply(shards.gather(upright(b), 1, n), upright(a)[group].mT, upright(a)[group].mT)
        del b, some_b
        finish(Variable(a))
        return

    a, b, product = run.kept
    if not run.backward:
        project(False, [*left, Variable(a)], [*right, Variable(b)])
        for group in groups:
            multiply(upright(a)[group], shards.gather(upright(b)[group], 1, n).mT, upright(product)[group])
        finish(Variable(product))
        return

    # `da` holds the gradient of the product until its own takes the place.
    da, db = planes(), planes()
    finish(Variable(product, da))
    for group in groups:
        d_product, own = upright(da)[group], upright(db)[group]
        whole = own if shards.size == 1 else own.new_empty(len(own), n, n)
        multiply(d_product.mT, upright(a)[group], whole)
        if whole is not own:
            own.copy_(shards.scatter_sum(whole, 1))
        multiply(shards.gather(upright(b)[group], 1, n).mT, d_product.mT, d_product.mT)

    # The norm's weights have a gradient from each of the two kernels that ran it.
    earlier = [(w.grad, w.grad.clone()) for w in norm if w.grad is not None]
    project(True, [*left, Variable(a, da)], [*right, Variable(b, db)], x.grad)
    for grad, part in earlier:
        grad.add_(part)
