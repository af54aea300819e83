"""Adam whose float32 state lives where there is room for it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from foldspeed.errors import SettingError
from foldspeed.memory import available
from foldspeed.ops.arguments import is_plain
from foldspeed.optim.update import Entry, update
from foldspeed.parallel.parts import clipping_factor, gradient_norm, is_sharded, local

_HOST = torch.device("cpu")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


class HybridAdam(torch.optim.Optimizer):
    """AdamW, or Adam if `adamw_mode` is off, for parameters of any floating dtype, whole or sharded.

    The moments are float32, and so is a master copy of the weights where they have 16 bits or are on another device.
    The state of the first parameters stays on their GPU, up to `device_budget` bytes, by default half of what is free
    when it is first needed. The rest is kept and updated on the host. `max_grad_norm` clips the gradients of all groups
    and all ranks by their joint norm, within the update. If that is not finite, the step is skipped with a warning, and
    `has_skipped` is true until the next.
    """

    def __init__(
        self,
        params: _Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        adamw_mode: bool = True,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        device_budget: float | None = None,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay), ("device_budget", device_budget)):
            if value is not None and not value >= 0:
                raise SettingError(f"{name} cannot be {value}. Give 0 or more.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise SettingError(f"betas cannot be {betas}. Give two numbers from 0 to below 1.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise SettingError(f"max_grad_norm cannot be {max_grad_norm}. Give a number above 0, or None.")
        self.max_grad_norm, self.device_budget = max_grad_norm, device_budget
        self._forget()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, defaults | {"maximize": maximize, "decoupled_weight_decay": adamw_mode})

    def _forget(self) -> None:
        self.has_skipped = False
        self._homes: dict[Tensor, tuple[torch.device, torch.device]] = {}  # Of the parameter, and of its state.
        self._room: dict[torch.device, float] = {}
        self._seen: dict[Tensor, tuple[tuple[Any, ...], Entry]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm, "device_budget": self.device_budget}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def home(self, x: Tensor) -> torch.device:
        """Where a parameter's state is kept and updated."""
        if x.device.type in ("cpu", "mps"):  # Apple's GPUs have the host's memory.
            return _HOST
        if x not in self._homes or self._homes[x][0] != x.device:
            if x.device not in self._room:
                self._room[x.device] = available(x.device) / 2 if self.device_budget is None else self.device_budget
            wide = _wide(x)
            size = local(x).numel() * wide.itemsize * (2 + self.defaults["amsgrad"] + (wide != x.dtype))
            fits = 0 < size <= self._room[x.device]
            self._room[x.device] -= size * fits
            self._homes[x] = x.device, x.device if fits else _HOST
        return self._homes[x][1]

    def step(self, closure: Callable[[], Any] | None = None, *, divisor: float = 1) -> Any:
        """`divisor` is the scale of the loss. Afterwards the gradients may or may not have been divided and clipped."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            groups = [[x for x in group["params"] if x.grad is not None] for group in self.param_groups]
            if self.max_grad_norm is not None:
                norm = gradient_norm(x for each in groups for x in each) / divisor
                self.has_skipped = not norm.isfinite()
                if self.has_skipped:
                    warnings.warn("A gradient is not finite, so the step is skipped.", RuntimeWarning, stacklevel=2)
                    return loss
                divisor = float(divisor / clipping_factor(norm, self.max_grad_norm))
            entries = [[self._entry(x, y) for x in each] for each, y in zip(groups, self.param_groups, strict=True)]
            for group, own, parameters in zip(self.param_groups, entries, groups, strict=True):
                update(own, group, divisor)
                torch.autograd.graph.increment_version(parameters)
                for x, entry in zip(parameters, own, strict=True):  # The gradient must not be kept.
                    self._seen[x] = self._marks(x), Entry(entry.weights, entry.weights, *entry[2:])
        return loss

    def _marks(self, x: Tensor) -> tuple[Any, ...]:
        """They differ once anything but `step` has changed the parameter or replaced its state."""
        own = getattr(x, "_local_tensor", x)
        place = own.data_ptr() if is_plain(own) else None
        return x._version, own._version, place, own.shape, own.stride(), own.dtype, *map(id, self.state[x].values())

    def _entry(self, x: Tensor, group: dict[str, Any]) -> Entry:
        assert x.grad is not None
        if x.grad.is_sparse or not x.is_floating_point():
            raise SettingError(f"{type(self).__name__} takes real, dense gradients. Use torch's Adam or SparseAdam.")
        if (gradient := _bare(x.grad)).shape != (weights := _bare(x)).shape:
            shapes = f"{list(gradient.shape)}, but its parameter has {list(weights.shape)}"
            raise SettingError(f"A gradient has shape {shapes}. Set it to None, and run backward again.")
        state, keys = self.state[x], _MOMENTS[: 2 + group["amsgrad"]]
        marks, entry = self._seen.get(x, (None, None))
        if entry and marks == self._marks(x) and len(entry.moments) == len(keys) and entry.is_sound():
            return Entry(entry.weights, gradient, *entry[2:])
        self._settle(x, state, keys)
        moments = [_bare(state[key]) for key in keys]
        master = _bare(state["master"]) if "master" in state else weights
        return Entry(weights, gradient, master, (*moments,), state["step"])

    def _settle(self, x: Tensor, state: dict[str, Any], keys: tuple[str, ...]) -> None:
        """Make what the state lacks, and bring the rest home."""
        home, wide, plain = self.home(x), _wide(x), torch.contiguous_format
        for key in (*keys, "master"):
            if key in state and local(state[key]).shape != local(x).shape:
                shapes = f"{list(state[key].shape)}, but its parameter has {list(x.shape)}"
                raise SettingError(f"The optimizer's {key} has shape {shapes}. Make a new optimizer.")
        state["step"] = torch.tensor(float(state.get("step", 0)), dtype=torch.float32, device=home)
        for key in keys:
            if key in state:
                state[key] = state[key].to(home, wide).contiguous()
            else:
                state[key] = torch.zeros_like(x, dtype=wide, device=home, memory_format=plain)
        master = state.pop("master", None)
        if (home, wide) != (x.device, x.dtype) or not local(x).is_contiguous():
            state["master"] = x.detach().to(home, wide, copy=True, memory_format=plain)
            if master is not None:  # It has more digits, but is stale where the weights have been loaded or changed.
                now, before = local(state["master"]), local(master).to(home, wide)
                torch.where(before.to(x.dtype) == now, before, now, out=now)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch's Adam and AdamW. torch would round it to the parameters' dtype."""
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [x for group in self.param_groups for x in group["params"]]
        states = {x: state_dict["state"].get(number) for number, x in zip(numbers, parameters, strict=False)}
        for x, state in states.items():
            if state and state.get("exp_avg", x).shape != x.shape:
                shapes = f"{list(state['exp_avg'].shape)} for a parameter of {list(x.shape)}"
                raise SettingError(f"The saved state has shape {shapes}. Load it into the model that it came from.")
        super().load_state_dict(state_dict | {"state": {}})
        for group in self.param_groups:
            group.update(self.defaults | group)
        for x, state in states.items():
            for key, value in (state or {}).items():
                self.state[x][key] = value.to(self.home(x), copy=True) if isinstance(value, Tensor) else value


class CPUAdam(HybridAdam):
    """`HybridAdam` with all of its state on the host."""

    def __init__(
        self,
        params: _Parameters,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        adamw_mode: bool = True,
        maximize: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        named: dict[str, Any] = {"adamw_mode": adamw_mode, "maximize": maximize, "max_grad_norm": max_grad_norm}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **named, device_budget=0)


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _bare(x: Tensor) -> Tensor:
    return local(x) if is_sharded(x) else x
