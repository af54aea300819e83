"""Hands each op to the C++ kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foldspeed.ops.arguments import Variable
from foldspeed.ops.native import library, triangle
from foldspeed.ops.native.library import Build
from foldspeed.ops.operator import NOTHING_KEPT, Launch, Shapes

_NO_LAYER = (Variable(), Variable())


def _attention(build: Build, run: Launch) -> None:
    q, k, v, bias, mask, offsets = run.inputs
    (heads, factor), additive = run.settings, offsets.value is not None
    build.call(
        "attention", run.backward, q, k, v, bias, offsets if additive else mask, run.out, heads, additive, factor
    )


def _pair_bias(build: Build, run: Launch) -> None:
    x, *weights = run.inputs
    first, second = (*_NO_LAYER, run.out), (*_NO_LAYER, *_NO_LAYER, Variable())
    build.call("project", run.backward, x, Variable(), *weights, *first, *second, None, *run.settings)


def _outer_operands(build: Build, run: Launch) -> None:
    before, left, right = run.inputs[:4], run.inputs[4:6], run.inputs[6:]
    assert left[0].value is not None
    a, b = (
        Variable(*(None if x is None else x.transpose(0, 1)[part] for x in run.out))
        for part in (slice(len(left[0].value)), slice(len(left[0].value), None))
    )
    build.call("project", run.backward, *before, *left, *_NO_LAYER, a, *right, *_NO_LAYER, b, None, *run.settings)


_ADAPTED = {
    "attention": _attention,
    "pair_bias": _pair_bias,
    "outer_operands": _outer_operands,
    "triangle_multiplication": triangle.launch,
}


def launch(op: str, run: Launch) -> None:
    build = library.build_for(run.dtype)
    if op in _ADAPTED:
        _ADAPTED[op](build, run)
    else:
        build.call(op, run.backward, *run.inputs, run.out, run.scale, run.addend, *run.settings)


def kept_shapes(op: str, inputs: Sequence[Any], settings: Sequence[Any]) -> Shapes:
    return ((3, inputs[4].shape[0], *inputs[0].shape[:2]), (0,)) if op == "triangle_multiplication" else NOTHING_KEPT


def fresh(x: Tensor) -> Tensor:
    return library.build_for(torch.float32).fresh(x)
