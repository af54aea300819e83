"""A kernel trusts its arguments, so their shapes are checked against each other before it reads any."""

import functools

from torch import Tensor

from foldspeed.ops.operator import Launch


def _layers(**layers: str) -> dict[str, str]:
    return {
        name: axes
        for layer, both in layers.items()
        for name, axes in ((f"{layer} weight", both), (f"{layer} bias", both.split()[0]))
    }


_INPUT = {"input": "rows n width"}
_MASKED = _INPUT | {"mask": "rows n"}
_UPDATE = {"result": "rows n outputs"}
_KEYS = "rows keys hidden"

# Each op's inputs in order, then its result.
_AXES = {
    "attention": {"q": "rows n hidden", "k": _KEYS, "v": _KEYS, "bias": "heads n keys"}
    | {"mask": "rows keys", "additive mask": "rows keys", "result": "rows n hidden"},
    "pair_bias": _INPUT | _layers(norm="width", projection="heads width") | {"result": "heads rows n"},
    **{
        op: _MASKED
        | {"bias": "heads n n"}
        | _layers(norm="width", query="hidden width", key=f"{keys} width", value=f"{keys} width")
        | _layers(gate="hidden width", output="outputs hidden")
        | _UPDATE
        for op, keys in (("gated_attention", "hidden"), ("global_attention", "head"))
    },
    "triangle_multiplication": _MASKED
    | _layers(norm="width", **dict.fromkeys(("left", "left_gate", "right", "right_gate"), "hidden width"))
    | _layers(product_norm="hidden", output="outputs hidden", gate="outputs width")
    | _UPDATE,
    "outer_operands": _MASKED | _layers(norm="width", left="p width", right="q width") | {"result": "rows p+q n"},
    "outer_product_mean": {"left operand": "rows p sequences", "right operand": "n q sequences", "count": "rows n"}
    | _layers(output="outputs p×q")
    | _UPDATE,
    "transition": _INPUT
    | _layers(norm="width", expand="hidden width", swish="hidden width", contract="outputs hidden")
    | _UPDATE,
}


def check(op: str, run: Launch) -> None:
    tensors: list[Tensor | None] = [*(x.value for x in run.inputs), run.out[run.backward]]
    first = tensors[0]
    assert first is not None
    for x in (*tensors, run.scale, run.addend):
        if x is not None and x.device != first.device:
            raise ValueError(
                f"{op}: one tensor is on {first.device} and another on {x.device}. Move all to one device."
            )
    heads = run.settings[0] if op.endswith("attention") else None
    _check(op, heads, *(None if x is None else x.shape for x in tensors))
    if run.addend is not None and tensors[-1] is not None and run.addend.shape != tensors[-1].shape:
        raise ValueError(f"{op}: the residual has shape {list(run.addend.shape)}, not {list(tensors[-1].shape)}.")


@functools.lru_cache(maxsize=1024)
def _check(op: str, heads: int | None, *shapes: tuple[int, ...] | None) -> None:
    sizes = {} if heads is None else {"heads": heads}
    for (name, axes), shape in zip(_AXES[op].items(), shapes, strict=True):
        if shape is None:
            continue
        wanted = [sizes.setdefault(axis, size) for axis, size in zip(axes.split(), shape, strict=False)]
        if list(shape) != wanted or len(shape) != len(axes.split()):
            wanted_axes = ", ".join(str(sizes.get(axis, axis)) for axis in axes.split())
            raise ValueError(f"{op}: the {name} has shape {list(shape)}, but the rest need [{wanted_axes}].")
        if "q" in sizes:
            sizes |= {"p+q": sizes["p"] + sizes["q"], "p×q": sizes["p"] * sizes["q"]}
        if heads is not None and "hidden" in sizes:
            if heads < 1 or sizes["hidden"] % heads:
                raise ValueError(f"{op}: {sizes['hidden']} channels cannot be {heads} heads.")
            sizes["head"] = sizes["hidden"] // heads
