"""Which dtype the matrix products run in."""

import torch
from torch import Tensor

from foldspeed.errors import SettingError
from foldspeed.ops.backends import choose

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(x: Tensor) -> torch.dtype:
    """For products on `x`: autocast's dtype where that is on, otherwise its own."""
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def dtype_for(precision: str, backend: str = "auto") -> torch.dtype:
    """What a precision means on this CPU. "auto" is bfloat16 only with its instructions: without, that is slower."""
    if precision == "auto":
        return torch.bfloat16 if choose(backend, "cpu", torch.bfloat16).detail.endswith("_bf16") else torch.float32
    if precision not in _DTYPES:
        raise SettingError(f"There is no precision {precision!r}. Choose one of: auto, {', '.join(_DTYPES)}.")
    return _DTYPES[precision]


def autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast("cpu", None if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)
