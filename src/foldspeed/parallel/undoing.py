"""Taking out of a module what `parallelize` and FSDP2 put in. FSDP2 has no way back of its own."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from foldspeed.parallel.parts import is_sharded

_HOOKS = ("forward_pre", "forward", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post")
_MAKERS = ("foldspeed.parallel.", "torch.distributed.")


class Plain:
    """What a module was. Make it before the module is changed, and call `seal` right after."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = [(layer, type(layer), dict(vars(layer)), dict(layer._parameters)) for layer in module.modules()]
        self.parameters = dict(module.named_parameters())
        self.changed: list[list[str]] = []

    def seal(self, module: nn.Module) -> None:
        for layer, _, before, _ in self.layers:
            self.changed.append([key for key, x in vars(layer).items() if key not in before or before[key] is not x])
        for name, x in module.named_parameters():
            if is_sharded(x):  # It stands in for the first one, which need not keep its memory meanwhile.
                self.parameters[name].data, self.parameters[name].grad = self.parameters[name].new_empty(0), None

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        for name, x in self.parameters.items():
            x.grad = None
            x.data = weights.get(name, x.data)
            for mark in ("replicas", "chunked_over"):
                vars(x).pop(mark, None)
        states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
        for (layer, kind, before, parameters), changed in zip(self.layers, self.changed, strict=True):
            if type(layer).__module__.startswith(_MAKERS) and type(layer) is not kind:
                layer.__class__ = kind
                states.pop(layer, None)
            for key in changed:
                vars(layer).pop(key, None)
            vars(layer).update({key: before[key] for key in changed if key in before})
            layer._parameters.update(parameters)
            for hooks in (getattr(layer, f"_{name}_hooks") for name in _HOOKS):
                for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
                    del hooks[key]


def _is_ours(hook: Any) -> bool:
    inner = getattr(hook, "func", None) or getattr(hook, "hook", None)
    return _is_ours(inner) if inner else (getattr(hook, "__module__", None) or "").startswith(_MAKERS)
