"""One Adam update of many tensors: by our own kernel for float32 and bfloat16 on the host, or else by torch's.

Torch's fused kernel wants the weights, the gradient and the moments in one dtype on one device. So a gradient that is
not like its master is brought over a batch at a time, and the batch's weights are cast back while they are in cache.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldspeed.ops.arguments import is_plain
from foldspeed.ops.native import library

_IN_CACHE = 2**18  # Elements in a batch, where the weights are on the host.
_IN_TRANSIT = 2**24  # And where each batch waits for a GPU.


class Entry(NamedTuple):
    """This rank's memory of one parameter. `master` is `weights` itself where those can be updated as they are.

    The master and the moments are dense, and have the shape of the weights. `step` is a float32 beside them.
    """

    weights: Tensor
    gradient: Tensor
    master: Tensor
    moments: tuple[Tensor, ...]
    step: Tensor

    def is_sound(self) -> bool:
        """Whether that still holds. Setting a tensor's `.data` can undo it, and no fused kernel would notice."""
        shape, device = self.weights.shape, self.step.device
        wide = torch.float64 if self.weights.dtype == torch.float64 else torch.float32
        for x in (self.master, *self.moments):
            if x.dtype != wide or x.shape != shape or x.device != device or not x.is_contiguous():
                return False
        return self.step.dtype == torch.float32 and self.step.ndim == 0


def update(entries: Sequence[Entry], group: Mapping[str, Any], divisor: float) -> None:
    """Count a step and take it, with the gradients divided by `divisor`."""
    kinds: dict[tuple[Any, ...], list[Entry]] = {}
    has_kernel, ours = not group["amsgrad"] and not isinstance(library.load(), str), []
    for x in entries:
        if has_kernel and _suits_our_kernel(x):
            ours.append(x)
        else:
            kind = x.master.device, x.master.dtype, x.weights.device, x.weights.dtype, x.master is x.weights
            kinds.setdefault(kind, []).append(x)
    if ours:
        _native(ours, group, divisor)
    for (*_, is_direct), alike in kinds.items():
        torch._foreach_add_([x.step for x in alike], 1)
        if alike := [x for x in alike if x.weights.numel()]:
            (_direct if is_direct else _staged)(alike, group, divisor)


def _suits_our_kernel(x: Entry) -> bool:
    weights, gradient = x.weights, x.gradient
    dtype = torch.float32 if x.master is weights else torch.bfloat16
    is_alike = weights.dtype == gradient.dtype == dtype and is_plain(weights) and is_plain(gradient)
    return is_alike and weights.is_cpu and gradient.is_cpu and weights.is_contiguous() and gradient.is_contiguous()


def _native(entries: list[Entry], group: Mapping[str, Any], divisor: float) -> None:
    table = array("Q")
    for weights, gradient, master, (first, second), step in entries:
        table.extend((weights.data_ptr(), gradient.data_ptr(), master.data_ptr(), first.data_ptr(), second.data_ptr()))
        table.extend((step.data_ptr(), weights.numel()))
    decay = (group["weight_decay"], 0) if group["decoupled_weight_decay"] else (0, group["weight_decay"])
    settings = group["lr"], *group["betas"], group["eps"], *decay, (-1 if group["maximize"] else 1) / divisor
    library.build_for(torch.float32).call("adam", False, *table.buffer_info()[:1], len(entries), *map(float, settings))


def _direct(entries: list[Entry], group: Mapping[str, Any], divisor: float) -> None:
    _fused(entries, [x.gradient.contiguous() for x in entries], group, divisor)


def _staged(entries: list[Entry], group: Mapping[str, Any], divisor: float) -> None:
    first = entries[0]
    is_far = first.weights.device != first.master.device
    batches = list(_batches(entries, _IN_CACHE if first.weights.is_cpu else _IN_TRANSIT))
    sizes = [[x.master.numel() for x in batch] for batch in batches]
    room = first.master.new_empty(max(map(sum, sizes)), pin_memory=is_far and first.weights.is_cuda)
    for batch, lengths in zip(batches, sizes, strict=True):
        gradients = room[: sum(lengths)].split_with_sizes(lengths)
        shaped = [x.view(entry.weights.shape) for x, entry in zip(gradients, batch, strict=True)]
        torch._foreach_copy_(shaped, [x.gradient for x in batch], non_blocking=is_far)
        if is_far:
            torch.accelerator.current_stream(first.weights.device).synchronize()
        _fused(batch, shaped, group, divisor)
        torch._foreach_copy_([x.weights for x in batch], [x.master for x in batch])


def _batches(entries: list[Entry], most: int) -> Iterator[list[Entry]]:
    batch, size = list[Entry](), 0
    for x in (part for entry in entries for part in _parts(entry, most)):
        if batch and size + x.master.numel() > most:
            yield batch
            batch, size = [], 0
        batch.append(x)
        size += x.master.numel()
    yield batch


def _parts(x: Entry, most: int) -> list[Entry]:
    if x.master.numel() <= most:
        return [x]
    rows = max(1, most * len(x.master) // x.master.numel())
    parts = zip(*(each.split(rows) for each in (x.weights, x.gradient, x.master, *x.moments)), strict=True)
    return [Entry(weights, gradient, master, (*moments,), x.step) for weights, gradient, master, *moments in parts]


def _fused(entries: list[Entry], gradients: list[Tensor], group: Mapping[str, Any], divisor: float) -> None:
    first, second, *largest = ([*x] for x in zip(*(x.moments for x in entries), strict=True))
    (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
        [x.master for x in entries],
        gradients,
        first,
        second,
        largest[0] if largest else [],
        [x.step for x in entries],
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        grad_scale=None if divisor == 1 else first[0].new_full((), divisor, dtype=torch.float32),
    )
