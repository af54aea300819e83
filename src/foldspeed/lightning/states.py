"""Between the shards that a rank holds and the whole tensors of a Lightning checkpoint, which any Trainer can load."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from foldspeed.optim.scaling import parameters_of
from foldspeed.parallel import Parallel
from foldspeed.parallel.parts import is_sharded

PREFIX = "steps."  # Of the LightningModule's names in the parallel model.


class States:
    """Every rank calls each method. Those for an optimizer still work when the parallel model has been undone."""

    def __init__(self, parallel: Parallel) -> None:
        self.parallel = parallel
        self.names: dict[Tensor, str] = {x: name for name, x in parallel.module.named_parameters()}
        self.shapes = {x: x.shape for x in self.names}  # Undoing makes a chunk whole, but not its state.

    def _is_shared(self, name: str, x: object) -> bool:
        return isinstance(x, Tensor) and (is_sharded(x) or self.parallel.is_split(name))

    def whole_weights(self, own: Mapping[str, Any]) -> dict[str, Any]:
        whole = self.parallel.whole
        return {name: whole(PREFIX + name, x) if self._is_shared(PREFIX + name, x) else x for name, x in own.items()}

    def own_weights(self, whole: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        shared = [name for name in whole if self._is_shared(PREFIX + name, own.get(name))]
        return {**whole, **{name: self.parallel.laid_out(PREFIX + name, own[name], whole[name]) for name in shared}}

    def whole_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Only rank 0 keeps the tensors that were gathered."""
        state_dict, parameters, states = optimizer.state_dict(), parameters_of(optimizer), {}
        for number, state in sorted(state_dict["state"].items()):
            x = parameters[number]
            whole = {key: self._whole(x, key, value) for key, value in state.items()}
            if self.parallel.world.rank == 0 or not self._is_shared(self.names[x], x):
                states[number] = whole
        return state_dict | {"state": states}

    def _whole(self, x: Tensor, key: str, value: Any) -> Any:
        if key != "step" and self._is_shared(self.names[x], x) and getattr(value, "shape", None) == self.shapes[x]:
            return self.parallel.whole(self.names[x], value)
        return value.full_tensor().cpu() if isinstance(value, Tensor) and is_sharded(value) else value  # type: ignore[attr-defined]

    @torch.no_grad()
    def own_state(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        states = dict(state_dict["state"])
        for number, x in zip(numbers, parameters_of(optimizer), strict=False):  # The optimizer refuses other lengths.
            if number in states and self._is_shared(name := self.names[x], x):
                home = getattr(optimizer, "home", lambda x: x.device)(x)
                states[number] = {
                    key: self.parallel.laid_out(name, x, value).to(home) if getattr(value, "ndim", 0) else value
                    for key, value in states[number].items()
                }
        return state_dict | {"state": states}
