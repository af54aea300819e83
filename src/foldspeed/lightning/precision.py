"""Autocast, loss scaling, and clipping that is right however the gradients are sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from foldspeed.errors import SettingError
from foldspeed.lightning.packages import PACKAGES
from foldspeed.lightning.reading import WholeNorms
from foldspeed.optim import LossScaler
from foldspeed.optim.scaling import parameters_of
from foldspeed.parallel.parts import clip_gradients, local

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision
else:
    Precision = object  # `joined` puts that of the Trainer's package behind ours.

_COMPUTED = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_STORED = {"bf16-true": torch.bfloat16, "64-true": torch.float64}
PRECISIONS = ("32-true", *_COMPUTED, *_STORED)


class FoldspeedPrecision(Precision):
    """The strategy makes it from the Trainer's `precision`. With 16, `scaler` is its `LossScaler`."""

    package: str

    def __init__(self, precision: Any, device_type: str, scaling: dict[str, Any]) -> None:
        if precision not in PRECISIONS:
            raise SettingError(
                f"FoldspeedStrategy has no precision={precision!r}. Choose from {', '.join(PRECISIONS)}."
            )
        if scaling and precision != "16-mixed":
            raise SettingError(f"{', '.join(scaling)} is for precision=16, but the Trainer has {precision!r}.")
        self.precision, self.device_type = precision, device_type
        self.scaler = LossScaler(**scaling) if precision == "16-mixed" else None

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module.to(_STORED[self.precision]) if self.precision in _STORED else module

    @contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(_STORED.get(self.precision, before))
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def module_init_context(self) -> AbstractContextManager[Any]:
        return self.tensor_init_context()

    def convert_input(self, data: Any) -> Any:
        if self.precision not in _STORED:
            return data
        return apply_to_collection(
            data, Tensor, lambda x: x.to(_STORED[self.precision]) if x.is_floating_point() else x
        )

    def forward_context(self) -> AbstractContextManager[Any]:
        if self.precision not in _COMPUTED:
            return self.tensor_init_context()
        # The cache would keep a copy of every weight that ZeRO has let go of.
        return torch.autocast(self.device_type, _COMPUTED[self.precision], cache_enabled=False)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        return super().pre_backward(self.scaler.scale(tensor) if self.scaler else tensor, module)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **settings: Any) -> Any:  # type: ignore[override]
        if not self.scaler:
            return super().optimizer_step(optimizer, model, partial(_agreed, optimizer, model, closure), **settings)
        loss, trainer = closure(), model.trainer
        if loss is None and model.automatic_optimization:
            return None
        if self._are_gradients_read(model):
            self.scaler.unscale_(optimizer)
            self._after_closure(model, optimizer)
            self.scaler.step(optimizer, **settings)
        else:  # Our optimizers then unscale and clip as they update.
            self.scaler.step(optimizer, max(0, trainer.gradient_clip_val or 0) or None, **settings)
        if model.automatic_optimization:  # Otherwise a second optimizer may yet need the scale.
            self.scaler.update()
        return loss

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        strategy = model.trainer.strategy
        is_needed = (strategy.zero or strategy.tp > 1) and self._are_gradients_read(model)
        with WholeNorms(strategy.parallel) if is_needed else nullcontext():
            super()._after_closure(model, optimizer)

    def _are_gradients_read(self, model: Any) -> bool:
        pl = PACKAGES[self.package]
        hooks = [
            (model, name) for name in ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients")
        ]
        hooks += [(callback, "on_before_optimizer_step") for callback in model.trainer.callbacks]
        is_overridden = pl.utilities.model_helpers.is_overridden
        return model.trainer.gradient_clip_algorithm == "value" or any(is_overridden(name, x) for x, name in hooks)

    def clip_gradients(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)  # From within Lightning's wrapper.
        with torch._C.DisableTorchFunction():  # Or `WholeNorms` would count the other ranks a second time.
            if self.scaler:
                self.scaler.unscale_(optimizer)
            super().clip_gradients(optimizer, *args, **kwargs)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        for x in parameters_of(optimizer):
            if x.grad is not None:
                local(x.grad).clamp_(-clip_val, clip_val)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_gradients(parameters_of(optimizer), clip_val)

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler and state_dict:
            self.scaler.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint.get("MixedPrecision", {}))  # What Lightning's own strategies save.


def _agreed(optimizer: Optimizer, model: Any, closure: Callable[[], Any]) -> Any:
    """L-BFGS steers by the loss, so ranks that saw only their own would part ways."""
    loss = closure()
    if isinstance(optimizer, torch.optim.LBFGS) and loss is not None:
        return model.trainer.strategy.reduce(loss.detach().clone())
    return loss
