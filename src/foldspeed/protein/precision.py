"""Keeps geometry out of autocast: at 100 Å from the origin, bfloat16 is half an ångström coarse."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """A context in which matrix products on that tensor's device keep the dtype of their operands."""
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()
