"""Which device a run takes, and which dtype its matrix products run in."""

import torch
from torch import Tensor

from foldspeed.errors import SettingError
from foldspeed.ops.backends import choose

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def device_for(name: torch.device | str, backend: str = "auto") -> torch.device:
    """The device of that name. "auto" is a GPU where there is one that the backend runs on."""
    counts = {"cuda": torch.cuda.device_count() * torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        kinds = {"native": (), "triton": ("cuda",)}.get(backend, counts)
        return device_for(next((kind for kind in kinds if counts[kind]), "cpu"))
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", *counts) or (colon and not (index.isascii() and index.isdigit())):
        raise SettingError(f"There is no device {str(name)!r}. Choose one of: auto, cpu, cuda, cuda:NUMBER, mps.")
    if kind != "cpu" and int(index or 0) >= counts[kind]:
        found = f"{counts[kind]} of that kind, counted from 0" if counts[kind] else "no GPU of that kind"
        raise SettingError(
            f"There is no device {str(name)!r}: torch {torch.__version__} finds {found}. Use auto or cpu."
        )
    return torch.device(kind, int(index or torch.cuda.current_device())) if kind == "cuda" else torch.device(kind)


def compute_dtype(x: Tensor) -> torch.dtype:
    """For products on `x`: autocast's dtype where that is on, otherwise its own."""
    device = x.device.type
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def dtype_for(precision: str, backend: str = "auto", device: torch.device | str = "cpu") -> torch.dtype:
    """What a precision means on a device. "auto" is bfloat16 only with its instructions: without, that is slower."""
    if precision != "auto":
        if precision not in _DTYPES:
            raise SettingError(f"There is no precision {precision!r}. Choose one of: auto, {', '.join(_DTYPES)}.")
        return _DTYPES[precision]
    if (device := torch.device(device)).type == "cuda":
        with torch.cuda.device(device):
            is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = backend != "triton" and choose(backend, device, torch.bfloat16).detail.endswith("_bf16")
    return torch.bfloat16 if is_fast else torch.float32


def autocast(dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.autocast:
    """torch's autocast for a 16-bit dtype, and none for a wider one."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return torch.autocast(torch.device(device).type, dtype if is_half else None, enabled=is_half)
