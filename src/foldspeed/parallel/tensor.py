"""Tensor parallelism: each rank holds a chunk of a linear layer's weight, as a plain parameter."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from foldspeed import nn as ours
from foldspeed.errors import SettingError
from foldspeed.parallel.moves import GroupShards, moved, same

# A paired column leaves its output in chunks, and a paired row takes its input so.
STYLES = ("column", "row", "paired_column", "paired_row")

# These read their children's weights, and do not call them.
_FUSED = (
    *(ours.RowAttention, ours.ColumnAttention, ours.GlobalAttention, ours.TriangleAttention),
    *(ours.TriangleMultiplication, ours.OuterProductMean, ours.Transition, nn.MultiheadAttention),
)


def resolve(module: nn.Module, plan: Mapping[str, str], ranks: int) -> dict[str, str]:
    """The style of each layer that the plan names. It changes nothing, and raises if the plan cannot work."""
    layers, styles = dict(module.named_modules(remove_duplicate=False)), dict[str, str]()
    uses = Counter(id(x) for layer in layers.values() for x in layer.parameters(recurse=False))
    for pattern, style in plan.items():
        if style not in STYLES:
            raise SettingError(f"tp_plan gives {pattern!r} the style {style!r}. Choose one of: {', '.join(STYLES)}.")
        names = [name for name, layer in layers.items() if fnmatchcase(name, pattern) and isinstance(layer, nn.Linear)]
        if not names:
            raise SettingError(f"In tp_plan, {pattern!r} names no nn.Linear. Take the names from `named_modules()`.")
        for name in names:
            if styles.setdefault(name, style) != style:
                raise SettingError(f"tp_plan makes {name!r} both {styles[name]} and {style}. Choose one.")
            if obstacle := _obstacle(layers[name], layers[name.rpartition(".")[0]], uses, style, ranks):
                raise SettingError(f"tp_plan names {name!r}, {obstacle}.")
    if len({style for style in styles.values() if style.startswith("paired")}) == 1:
        raise SettingError("tp_plan has only one of paired_column and paired_row. Give both, or use column and row.")
    return styles


def _obstacle(layer: Any, parent: nn.Module, uses: Counter[int], style: str, ranks: int) -> str | None:
    if isinstance(parent, _FUSED):
        return f"which is part of a fused {type(parent).__name__}. Leave it out, and split that with dap or zero"
    if type(layer).forward is not nn.Linear.forward or "weight" not in layer._parameters:
        return "which is not a plain nn.Linear. Leave it out"
    if any(uses[id(x)] > 1 for x in layer.parameters()):
        return "whose weights are tied to another layer's. Leave it out"
    if style.startswith("paired") and (width := layer.weight.shape[_axis(style)]) % ranks:
        return f"whose {width} channels do not divide among {ranks} ranks. Use {style.removeprefix('paired_')}"
    return None


def _axis(style: str) -> int:
    return int(style.endswith("row"))


def split_layers(module: nn.Module, styles: Mapping[str, str], shards: GroupShards) -> dict[str, tuple[int, int]]:
    """-> for each parameter that is now a chunk, its axis and the whole length of that."""
    splits = {}
    for name, style in styles.items():
        layer, axis = module.get_submodule(name), _axis(style)
        for key, x in layer.named_parameters():
            if key == "weight" or not axis:
                splits[f"{name}.{key}".removeprefix(".")] = axis, x.shape[axis]
                x.data, x.grad = shards.split(x.data, axis).clone(), None
        layer.forward = partial(_row if axis else _column, layer, shards, style.startswith("paired"))
        # torch's transformer layer reads its children's weights in eval mode, unless one has a hook.
        layer.register_forward_pre_hook(lambda *_: None)
    return splits


def _column(layer: Any, shards: GroupShards, is_paired: bool, input: Tensor) -> Tensor:
    part = F.linear(moved(input, same, shards.summed), layer.weight, layer.bias)
    if is_paired:
        return part
    return moved(part, lambda x: shards.joined(x, -1, layer.out_features), lambda grad: shards.split(grad, -1))


def _row(layer: Any, shards: GroupShards, is_paired: bool, input: Tensor) -> Tensor:
    if not is_paired:
        input = moved(input, lambda x: shards.split(x, -1), lambda grad: shards.joined(grad, -1, layer.in_features))
    total = moved(F.linear(input, layer.weight), shards.summed, same)
    return total if layer.bias is None else total + layer.bias.to(total.dtype)
