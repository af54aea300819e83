"""AlphaFold 2 training and prediction in PyTorch, through fused kernels.

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foldspeed import compat, config, inject, nn, ops, parallel
    from foldspeed import lightning as lightning
    from foldspeed.config import Config
    from foldspeed.data import load_example
    from foldspeed.errors import BackendError, FoldspeedError, InputError, SettingError
    from foldspeed.inject import accelerate, restore
    from foldspeed.model import AlphaFold, AlphaFoldLoss
    from foldspeed.model.converting import convert
    from foldspeed.ops import attention
    from foldspeed.optim import CPUAdam, HybridAdam, LossScaler
    from foldspeed.parallel import (
        clip_grad_norm_,
        full_state_dict,
        load_checkpoint,
        parallelize,
        save_checkpoint,
        shard_optimizer,
    )
    from foldspeed.predict import predict
    from foldspeed.train import train

__version__ = "0.1.0"
__all__ = [
    "AlphaFold",
    "AlphaFoldLoss",
    "BackendError",
    "CPUAdam",
    "Config",
    "FoldspeedError",
    "HybridAdam",
    "InputError",
    "LossScaler",
    "SettingError",
    "accelerate",
    "attention",
    "clip_grad_norm_",
    "compat",
    "config",
    "convert",
    "full_state_dict",
    "inject",
    "load_checkpoint",
    "load_example",
    "nn",
    "ops",
    "parallel",
    "parallelize",
    "predict",
    "restore",
    "save_checkpoint",
    "shard_optimizer",
    "train",
]

_HOMES = {
    **dict.fromkeys(("AlphaFold", "AlphaFoldLoss"), "model"),
    **dict.fromkeys(("BackendError", "FoldspeedError", "InputError", "SettingError"), "errors"),
    **dict.fromkeys(("clip_grad_norm_", "full_state_dict", "parallelize", "shard_optimizer"), "parallel"),
    **dict.fromkeys(("load_checkpoint", "save_checkpoint"), "parallel"),
    **dict.fromkeys(("CPUAdam", "HybridAdam", "LossScaler"), "optim"),
    **dict.fromkeys(("accelerate", "restore"), "inject"),
    "Config": "config",
    "attention": "ops",
    "convert": "model.converting",
    "load_example": "data",
    "predict": "predict",
    "train": "train",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "lightning"):  # `import *` must not need an extra.
        raise AttributeError(f"module 'foldspeed' has no attribute {name!r}")
    module = importlib.import_module(f"foldspeed.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `predict` or `train` would otherwise hide the function of the same name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
