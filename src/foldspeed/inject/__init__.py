"""Choosing the backend of a model's layers."""

import warnings
from typing import TypeVar

from torch import nn

from foldspeed.nn import Layer
from foldspeed.ops import Ops, choose, device_for

__all__ = ["accelerate"]

_Module = TypeVar("_Module", bound=nn.Module)


def accelerate(module: _Module, backend: str = "auto") -> _Module:
    """Make every foldspeed layer in `module` run on `backend`. It works in place, and returns the module.

    The backend is "auto", "native", "triton", "tiled" or "reference". One that this machine lacks raises at once.
    """
    choose(backend, device_for("auto", backend))
    layers = [layer for layer in module.modules() if isinstance(layer, Layer)]
    if not layers:
        warnings.warn(f"{type(module).__name__} has no layer that foldspeed knows, and is unchanged.", stacklevel=2)
    for layer in layers:
        layer.ops = Ops(backend)
    return module
