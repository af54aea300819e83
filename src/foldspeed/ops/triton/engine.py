"""Hands each op to the Triton kernels."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from foldspeed.ops.operator import NOTHING_KEPT, Launch, Shapes
from foldspeed.ops.triton import attention, cards, outer, replay, shapes, tokenwise, triangle
from foldspeed.ops.triton.steps import Steps
from foldspeed.ops.triton.views import padded

_OPS = {
    "attention": attention.attention,
    "pair_bias": tokenwise.pair_bias,
    "gated_attention": attention.gated_attention,
    "global_attention": attention.global_attention,
    "triangle_multiplication": triangle.triangle_multiplication,
    "outer_operands": tokenwise.outer_operands,
    "outer_product_mean": outer.outer_product_mean,
    "transition": tokenwise.transition,
}


def launch(op: str, run: Launch) -> None:
    device, function = run.kept.device, functools.partial(_launch, op, run)
    with torch.cuda.device(device) if run.kept.is_cuda else nullcontext(), torch.autocast(device.type, enabled=False):
        if run.shards.size > 1 or (stream := _stream(device)) is None:
            return function(None)
        tensors = [*itertools.chain(*run.inputs, run.out), run.scale, run.addend, run.kept, run.statistics]
        return replay.run(function, (op, run.settings, run.dtype, cards.takes_tf32(device, run.dtype)), tensors, stream)


def _stream(device: torch.device) -> int | None:
    """None in the interpreter, which has no compiled kernels to launch again."""
    card = cards.card(device)
    if device.type != "cuda" or isinstance(card, str) or card.interpreted:
        return None
    return driver.active.get_current_stream(device.index)


def _launch(op: str, run: Launch, recorder: replay.Recorder | None) -> None:
    shapes.check(op, run)
    result = run.out[run.backward]
    assert result is not None
    if run.backward:
        wanted = kept_shapes(op, [x.value for x in run.inputs], run.settings)
        if (run.kept.shape, run.statistics.shape) != wanted:
            raise ValueError(f"{op}: backward was not given what forward kept.")
    has_no_keys = op == "attention" and run.inputs[1].value is not None and not run.inputs[1].value.numel()
    # A rank with no rows still has its part in a gather.
    if has_no_keys or (not result.numel() and run.shards.size == 1):
        for x in (run.out.value, *(x.grad for x in run.inputs)):
            if x is not None:
                x.zero_()
        return
    _OPS[op](Steps(result.device, run.dtype, recorder), run)


def kept_shapes(op: str, inputs: Sequence[Any], settings: Sequence[Any]) -> Shapes:
    rows, n, width = inputs[0].shape
    if op == "triangle_multiplication":
        return (3, inputs[4].shape[0], padded(rows), padded(n)), (0,)
    if op in ("attention", "gated_attention"):
        return (rows, n, width if op == "attention" else inputs[5].shape[0]), (rows, settings[0], 2, n)
    return NOTHING_KEPT


def fresh(x: Tensor) -> Tensor:
    return x
