"""Dynamic loss scaling, which keeps small gradients from vanishing in float16."""

import math
from typing import Any

import torch
from torch import Tensor

from foldspeed.errors import SettingError
from foldspeed.optim.adam import HybridAdam
from foldspeed.parallel.parts import clipping_factor, gradient_norm, multiply_gradients
from foldspeed.parallel.world import current

_VERSION = 1


class LossScaler:
    """Used as torch's GradScaler is: `scale(loss).backward()`, `step(optimizer)`, `update()`. Every rank calls those.

    If a gradient overflows on any rank, all skip the step. The `hysteresis`-th overflow since the scale last grew, and
    each after it, multiplies the scale by `backoff_factor`. After `growth_interval` steps with none it grows again.
    """

    def __init__(
        self,
        initial_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 1,
        min_scale: float = 2.0**-8,
        max_scale: float = 2.0**32,
    ) -> None:
        for name, value, is_right, cure in (
            ("min_scale", min_scale, 0 < min_scale <= max_scale < math.inf, "above 0, and at most a finite max_scale"),
            (
                "initial_scale",
                initial_scale,
                min_scale <= initial_scale <= max_scale,
                f"from {min_scale} to {max_scale}",
            ),
            ("growth_factor", growth_factor, growth_factor >= 1, "from 1"),
            ("backoff_factor", backoff_factor, 0 < backoff_factor < 1, "between 0 and 1"),
            ("growth_interval", growth_interval, growth_interval >= 1, "from 1"),
            ("hysteresis", hysteresis, hysteresis >= 1, "from 1"),
        ):
            if not is_right:
                raise SettingError(f"{name} cannot be {value}. Give a number {cure}.")
        self.growth_factor, self.backoff_factor, self.growth_interval = growth_factor, backoff_factor, growth_interval
        self.hysteresis, self.min_scale, self.max_scale = hysteresis, min_scale, max_scale
        self._scale, self._clean_steps, self._overflows = float(initial_scale), 0, 0
        self._unscaled: dict[int, bool] = {}  # By optimizer: whether it overflowed.
        self._outcomes: list[bool] = []

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """For looking at the true gradients, or changing them, before `step`. A second call does nothing."""
        if id(optimizer) not in self._unscaled:
            self._unscaled[id(optimizer)] = _has_overflowed(gradient_norm(parameters_of(optimizer)))
            multiply_gradients(parameters_of(optimizer), torch.tensor(1 / self._scale, dtype=torch.float64))

    def step(self, optimizer: torch.optim.Optimizer, max_norm: float | None = None, **settings: Any) -> bool:
        """Unscale, clip to `max_norm` and update, unless a gradient has overflowed. -> whether the step was taken."""
        overflowed = self._unscaled.pop(id(optimizer), None)
        divisor = self._scale if overflowed is None else 1
        if overflowed is None or max_norm is not None:
            norm = gradient_norm(parameters_of(optimizer)) / divisor
            overflowed = _has_overflowed(norm) or bool(overflowed)
            if max_norm is not None and not overflowed:
                divisor /= float(clipping_factor(norm, max_norm))
        self._outcomes.append(overflowed)
        if overflowed:
            optimizer._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns that it came first.
        elif isinstance(optimizer, HybridAdam):
            optimizer.step(divisor=divisor, **settings)
        else:
            if divisor != 1:
                multiply_gradients(parameters_of(optimizer), torch.tensor(1 / divisor, dtype=torch.float64))
            optimizer.step(**settings)
        return not overflowed

    def update(self, overflowed: bool | None = None) -> None:
        """Adjust the scale by the steps since the last call, or by what a caller who takes its own steps says."""
        outcomes = [*self._outcomes, *self._unscaled.values()] if overflowed is None else [overflowed]
        self._outcomes, self._unscaled = [], {}
        if any(outcomes):
            self._clean_steps, self._overflows = 0, self._overflows + 1
            if self._overflows >= self.hysteresis:
                self._scale = max(self.min_scale, self._scale * self.backoff_factor)
        elif outcomes:
            self._clean_steps += 1
            if self._clean_steps >= self.growth_interval:
                self._scale = min(self.max_scale, self._scale * self.growth_factor)
                self._clean_steps = self._overflows = 0

    def state_dict(self) -> dict[str, Any]:
        counts = {"clean_steps": self._clean_steps, "overflows": self._overflows}
        return {"version": _VERSION, "scale": self._scale} | counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also takes that of torch's GradScaler."""
        if state.get("version", 0) > _VERSION:
            raise SettingError(f"The loss scale was saved in version {state['version']}. Upgrade foldspeed.")
        self._scale, self._overflows = float(state["scale"]), state.get("overflows", 0)
        self._clean_steps = state.get("clean_steps", state.get("_growth_tracker", 0))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _has_overflowed(norm: Tensor) -> bool:
    return current().any(not norm.isfinite())[0]
