"""Hooks take the norms of gradients as if those were whole. Within them, that is made true."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from foldspeed.parallel import Parallel
from foldspeed.parallel.parts import is_sharded

# What a norm, or a look for infinities, begins with.
_READING = {"norm", "linalg_norm", "linalg_vector_norm", "pow", "__pow__", "square", "abs", "sum"}
_READING |= {"mean", "std", "max", "min", "isnan", "isinf", "isfinite", "flatten", "view", "reshape", "float", "double"}
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class WholeNorms(TorchFunctionMode):
    """A number that comes from ZeRO's shards is summed up at once, and a chunk that is read stands for all chunks."""

    def __init__(self, parallel: Parallel) -> None:
        super().__init__()
        self.parallel, named = parallel, parallel.module.named_parameters()
        self.chunks = {x.grad: name for name, x in named if x.grad is not None and parallel.is_split(name)}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._foreach_norm:  # It cannot take whole tensors together with shards.
            own = (torch.linalg.vector_norm, types)
            return [self.__torch_function__(*own, (x, *args[1:]), kwargs) for x in args[0]]
        if getattr(func, "__name__", "") in _READING and self.chunks:
            args = tree_map_only(Tensor, self._whole, args)
        out = func(*args, **(kwargs or {}))
        if func in _ALIASES and args[0] in self.chunks:
            self.chunks[out] = self.chunks[args[0]]
        is_partial = isinstance(out, Tensor) and is_sharded(out) and not out.ndim
        return out.full_tensor() if is_partial else out

    def _whole(self, x: Tensor) -> Tensor:
        return self.parallel.whole(self.chunks[x], x).to(x.device) if x in self.chunks else x
