"""This rank's part of a parameter or a gradient, and norms that count the parts of all ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "to_local")


def local(x: Tensor) -> Tensor:
    """This rank's memory of a tensor, sharded or not."""
    return getattr(x, "_local_tensor", x).detach()  # `to_local` takes twenty times as long.


def gradient_norm(parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
    """The norm of all their gradients, in float32 at least. Ranks that share one of the parameters call it together."""
    kinds: dict[tuple[Any, ...], list[Tensor]] = {}
    for x in parameters:
        if (grad := x.grad) is not None:
            spread = (grad.device_mesh, grad.placements) if is_sharded(grad) else (None, ())  # type: ignore[attr-defined]
            own = grad.coalesce().values() if grad.is_sparse else local(grad)
            kinds.setdefault((*spread, getattr(x, "chunked_over", None), own.device, own.dtype), []).append(own)
    norms = []
    for (mesh, placements, chunked_over, device, dtype), gradients in kinds.items():
        wide, filled = torch.promote_types(dtype, torch.float32), [x for x in gradients if x.numel()]
        each = torch._foreach_norm(filled or [gradients[0].new_zeros(1)], norm_type, None if wide == dtype else wide)
        norm = torch.linalg.vector_norm(torch.stack(each), norm_type)
        groups = [mesh.get_group(axis) for axis, placement in enumerate(placements) if placement.is_shard()]
        for group in filter(None, (*groups, chunked_over)):
            sent = norm.to(device if "gloo" in dist.get_backend_config(group) else "cuda")
            dist.all_gather(found := [torch.empty_like(sent) for _ in range(group.size())], sent, group)
            norm = torch.linalg.vector_norm(torch.stack(found), norm_type)
        norms.append(norm)
    if not norms:
        return torch.zeros(())
    return torch.linalg.vector_norm(torch.stack([x.to(norms[0].device) for x in norms]), norm_type)


def multiply_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    gradients = [local(x.grad) for x in parameters if x.grad is not None]
    for device in {x.device for x in gradients}:  # Offloading leaves scalars on the GPU.
        torch._foreach_mul_([x for x in gradients if x.device == device], factor.to(device))


def clipping_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1)


def clip_gradients(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2.0, scale: float = 1) -> Tensor:
    """Divide the gradients by the loss's `scale` and clip them, in one pass. -> their norm between the two."""
    parameters = list(parameters)
    norm = gradient_norm(parameters, norm_type) / scale
    multiply_gradients(parameters, clipping_factor(norm, max_norm) / scale)
    return norm
