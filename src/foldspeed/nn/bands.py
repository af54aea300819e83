"""Plain PyTorch on a tensor the size of the pair, a band of rows at a time, so that its temporaries stay small.

With gradients on there is one band, since autograd would keep every band's temporaries anyway.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from foldspeed.ops import rows_per_tile


def bands(rows: int, per_row: int, device: torch.device) -> list[slice]:
    """At least one. `per_row` counts the elements that one row needs in its largest temporary."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return [slice(None)]
    step = rows_per_tile(per_row, device)
    return [slice(start, start + step) for start in range(0, max(rows, 1), step)]


def by_bands(function: Callable[[slice], Tensor], rows: int, per_row: int, device: torch.device) -> Tensor:
    """`function(all rows)`."""
    first, *rest = bands(rows, per_row, device)
    band = function(first)
    if not rest:
        return band
    out = band.new_empty(rows, *band.shape[1:])
    out[first] = band
    for part in rest:
        out[part] = function(part)
    return out


def rewritten(x: Tensor, function: Callable[[slice], Tensor], per_row: int = 0) -> Tensor:
    """`function(all rows)` in the shape and dtype of `x`, which it may read and, with gradients off, overwrites."""
    parts = bands(len(x), max(per_row, x.shape[1:].numel()), x.device)
    if len(parts) == 1:
        return function(parts[0]).to(x.dtype)
    for part in parts:
        x[part] = function(part)
    return x
