"""The settings that cannot work together. Each is refused before the first step."""

from collections.abc import Container
from typing import Any

import torch

from foldspeed.errors import SettingError
from foldspeed.optim.scaling import parameters_of

# These read or write whole parameters.
_CALLBACKS = ("StochasticWeightAveraging", "WeightAveraging", "ModelPruning", "BaseFinetuning")
_OPTIMIZERS = ("LBFGS", "Adafactor", "Muon", "Rprop", "SparseAdam", "ZeroRedundancyOptimizer")


def _among(instance: object, names: Container[str]) -> bool:
    return any(kind.__name__ in names for kind in type(instance).__mro__)


def _sharding(zero: int, tp: int) -> str:
    return " and ".join([f"zero={zero}"] * bool(zero) + [f"tp={tp}"] * (tp > 1))


def check_trainer(trainer: Any, zero: int, tp: int) -> None:
    for callback in trainer.callbacks:
        if _sharding(zero, tp) and _among(callback, _CALLBACKS):
            raise SettingError(
                f"{type(callback).__name__} needs whole parameters, which {_sharding(zero, tp)} shards. "
                "Leave out one or the other."
            )
    if zero and not trainer.lightning_module.automatic_optimization:
        raise SettingError(f"zero={zero} cannot run a backward pass inside training_step. Set automatic_optimization.")


def check_optimizer(optimizer: Any, parameters: Container[Any], zero: int, tp: int, precision: str) -> None:
    name = type(optimizer).__name__
    if any(x not in parameters for x in parameters_of(optimizer)):
        raise SettingError(
            f"{name} has parameters that the module has not, so their gradients would not be shared among ranks. "
            "Register them, and make the optimizer in configure_optimizers from `self.parameters()`."
        )
    if _sharding(zero, tp) and _among(optimizer, _OPTIMIZERS):
        raise SettingError(f"{name} needs whole parameters, which {_sharding(zero, tp)} shards. Use zero=0 and tp=1.")
    if precision == "16-mixed" and isinstance(optimizer, torch.optim.LBFGS):
        raise SettingError(f"{name} runs the closure itself, so precision=16 cannot scale it. Use bf16-mixed or 32.")
