"""Tensors that never change, made once for each device and dtype."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

_Made = TypeVar("_Made")


def made_once(make: Callable[[torch.device | str, torch.dtype], _Made]) -> Callable[..., _Made]:
    """To `torch.compile` the result is a constant. It would trace through a plain cache."""
    cached = cache(make)

    def constant(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> _Made:
        # Tensors made in inference mode could not be saved for backward by a later caller.
        with torch.inference_mode(False):
            return cached(device, dtype)

    # `torch.compiler.assume_constant_result` sets this too, but first imports the compiler, which takes a second.
    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]
    constant.cache_clear = cached.cache_clear  # type: ignore[attr-defined]
    return constant
