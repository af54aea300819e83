"""ZeRO on torch's FSDP2. Between steps every stage holds a shard of the weights, so any optimizer is sharded too.

Stage 3 gathers a block's weights for its forward and again for its backward. Stages 1 and 2 keep them gathered until
the step's last backward. Stage 1 also keeps whole gradients under `no_sync`, where the others reduce them each time.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils._pytree import tree_any, tree_map_only

from foldspeed.model import AlphaFold
from foldspeed.parallel.moves import moved, same

_LISTS = (nn.ModuleList, nn.Sequential)


def units(module: nn.Module) -> list[nn.Module]:
    """The blocks whose weights are gathered one at a time. Tied weights stay with the rest, which is one unit."""

    def uses(part: nn.Module) -> Counter[int]:
        return Counter(id(x) for _, x in part.named_parameters(remove_duplicate=False))

    everywhere = uses(module)
    return [x for x in _blocks(module) if (own := uses(x)) and all(everywhere[key] == own[key] for key in own)]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, AlphaFold):  # The template stack runs once for each template, and ranks differ in those.
        yield from (*module.extra_msa.stack.blocks, *module.evoformer.blocks)
        return
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward and not isinstance(child, AlphaFold)
        yield from [child] if isinstance(module, _LISTS) and is_called else _blocks(child)


class Zero:
    def __init__(self, module: nn.Module, mesh: Any, stage: int, offload: bool) -> None:
        self.mesh, self.stage, self.reduces = mesh, stage, True
        self.scalars = [x for x in module.parameters() if not x.ndim]  # FSDP2 does not take them.
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()
        self.units: list[Any] = [*units(module), module]
        for unit in self.units:
            unit.register_forward_hook(_without_views)
            keeps = stage < 3 or unit is module
            fully_shard(
                unit, mesh=mesh, reshard_after_forward=not keeps, offload_policy=policy, ignored_params={*self.scalars}
            )
        self.root = self.units[-1]
        if hasattr(self.root, "set_reduce_scatter_unused_params"):  # From torch 2.13.
            self.root.set_reduce_scatter_unused_params(True)
        else:
            for unit in self.units:
                if group := unit._get_fsdp_state()._fsdp_param_group:
                    group.post_backward = partial(_reduce_unused_too, group, group.post_backward)

        self.parameters = list(module.parameters())
        self.used, self.watched, self.is_queued = [False] * len(self.parameters), set[int](), False
        places = {id(x): i for i, x in enumerate(self.parameters)}
        for unit in self.units:
            own = [(layer, key, places.pop(id(x))) for layer, key, x in _slots(unit) if id(x) in places]
            unit.register_forward_pre_hook(partial(self._watch, own))

    def _watch(self, slots: list[tuple[nn.Module, str, int]], *_: object) -> None:
        """The whole parameters that take the gradients exist only once FSDP2 has gathered them."""
        self.is_queued &= torch._C._current_graph_task_id() != -1  # A backward that raised has not cleared it.
        for layer, key, place in slots:
            if place not in self.watched and (x := getattr(layer, key)).requires_grad:
                self.watched.add(place)
                x.register_post_accumulate_grad_hook(partial(self._note, place))

    def _note(self, place: int, _: object) -> None:
        self.used[place] = True
        if self.reduces and not self.is_queued:
            self.is_queued, had_none = True, [x.grad is None or not x.ndim for x in self.parameters]
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._finish, had_none))

    def _finish(self, had_none: list[bool]) -> None:
        """A parameter that no rank used has been given zeros. One process would leave it out of the step."""
        group = self.mesh.get_group()
        device = "cpu" if "gloo" in dist.get_backend_config(group) else self.mesh.device_type
        dist.all_reduce(counts := torch.tensor(self.used, dtype=torch.int32, device=device), group=group)
        self.used, self.is_queued = [False] * len(self.parameters), False
        for x, count, is_new in zip(self.parameters, counts.tolist(), had_none, strict=True):
            if x.ndim and is_new and not count:
                x.grad = None
            elif count and not x.ndim:
                x.grad = (torch.zeros_like(x) if x.grad is None else x.grad) / group.size()
                dist.all_reduce(x.grad, group=group)

    def reshard(self) -> None:
        """A forward with no backward leaves weights gathered, and the next would not see a change to the shards."""
        for unit in self.units:
            unit.reshard()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        def set_to(is_last: bool) -> None:
            self.reduces = is_last or self.stage > 1
            self.root.set_requires_gradient_sync(self.reduces)
            self.root.set_reshard_after_backward(is_last or self.stage > 2)

        set_to(False)
        try:
            yield
        finally:
            set_to(True)


def _reduce_unused_too(group: Any, post_backward: Callable[..., None], *args: object) -> None:
    """FSDP2 sends the gradients that exist, so ranks that used other parameters would send other lengths."""
    for parameter in group.fsdp_params if group.reduce_grads else ():
        whole = getattr(parameter, "_unsharded_param", None)
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*args)


def _without_views(_: nn.Module, __: object, out: Any) -> Any:
    """Changing a view in place would drop FSDP2's hook on it. These share the memory, but are no views to autograd."""

    def is_view(x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.requires_grad and x._base is not None

    return tree_map_only(is_view, lambda x: moved(x, same, same), out) if tree_any(is_view, out) else None


def _slots(unit: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    return ((layer, key, x) for layer in unit.modules() for key, x in layer.named_parameters(recurse=False))
