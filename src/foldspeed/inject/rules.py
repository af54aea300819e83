"""How a host's layer is described, and how its weights are read by that description."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foldspeed.ops import Affine, Ops
from foldspeed.ops.arguments import is_plain, is_watched

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Kind(NamedTuple):
    """`run(parts, **inputs)` is the layer. `example(parts)` gives the shape of each of its tensor inputs in a check."""

    name: str
    run: Callable[..., Any]
    example: Callable[["Parts"], dict[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Rule:
    """One layer of a host.

    `parts` gives the path of each child by its role. A role that ends in "norm" is a layer norm and "dropout" is any
    module; the rest are linear. "path 1/4" is the second quarter of a layer's outputs, and "path?" may be absent.
    `inputs` gives the host's name for each argument of the kind's function, or a function of all the call's arguments.
    `settings` are passed to that as they are, or if they are functions, are asked of the layer. A call with a true
    value for one of `unless` runs the host's own code, and `obstacle` says why a layer is always left.
    """

    kind: Kind
    parts: Mapping[str, str]
    inputs: Mapping[str, str | Callable[[Mapping[str, Any]], Any]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    unless: tuple[str, ...] = ()
    obstacle: str = ""
    places: Mapping[str, tuple[tuple[str, ...], int, int]] = field(init=False)
    taken: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        places = {}
        for role, text in self.parts.items():
            path, _, share = text.removesuffix("?").partition(" ")
            index, count = map(int, (share or "0/1").split("/"))
            places[role] = tuple(path.split(".")), index, count
        object.__setattr__(self, "places", places)
        object.__setattr__(self, "taken", tuple(x for x in self.inputs.values() if isinstance(x, str)))

    def child(self, layer: nn.Module, role: str) -> Any:
        found: Any = layer if role in self.places else None
        for name in self.places[role][0] if found is not None else ():
            found = None if found is None else found._modules.get(name)
        return found

    def fits(self, layer: nn.Module, forward: Callable[..., Any]) -> bool:
        """By the names of its children and arguments alone."""
        if any(self.child(layer, role) is None and not text.endswith("?") for role, text in self.parts.items()):
            return False
        return all(name in parameters_of(forward) for name in self.taken)

    def obstacle_in(self, layer: nn.Module) -> str:
        """Why the layer's weights cannot stand for what its children do, or nothing. It is asked at every call."""
        if self.obstacle:
            return self.obstacle
        children = [(role, self.child(layer, role)) for role in self.places if role != "dropout"]
        for role, child in children:
            if child is not None and not _is_plain(child, role.endswith("norm")):
                kind = "layer norm" if role.endswith("norm") else "Linear"
                return f"its {'.'.join(self.places[role][0])} is not a plain {kind}"
        for path, part in layer.named_modules():
            if path and ("forward" in part.__dict__ or any(len(getattr(part, name)) for name in _HOOKS)):
                return f"its {path} has a hook, which a fused op would not call"
            if any(x is not None for x in part._parameters.values()) and not any(part is x for _, x in children):
                return f"it has weights that foldspeed does not know{f', in {path}' if path else ''}"
        return ""


@functools.cache
def parameters_of(forward: Callable[..., Any]) -> dict[str, Any]:
    """The named arguments after `self`, with their defaults."""
    found = list(inspect.signature(forward).parameters.values())[1:]
    named = (x for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return {x.name: None if x.default is x.empty else x.default for x in named}


def _is_plain(child: Any, is_norm: bool) -> bool:
    if len(child._modules) or len(child._buffers) or any(name not in ("weight", "bias") for name in child._parameters):
        return False
    weight = getattr(child, "weight", None)
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or not (is_watched() or _is_dense(weight)):
        return False
    if is_norm:
        return weight.ndim == 1 and hasattr(child, "eps") and hasattr(child, "bias")
    return isinstance(child, nn.Linear) and getattr(child, "precision", None) is None


def _is_dense(weight: Tensor) -> bool:
    # ZeRO's shards are made whole before a call.
    return weight.layout == torch.strided and (is_plain(weight) or hasattr(weight, "to_local"))


class Parts:
    """A layer's weights by their roles, as they are now."""

    def __init__(self, layer: Any, rule: Rule, ops: Ops) -> None:
        self.layer, self.rule, self.ops = layer, rule, ops

    def get(self, role: str) -> Affine | None:
        return None if self.rule.child(self.layer, role) is None else self[role]

    def __getitem__(self, role: str) -> Affine:
        child, (_, index, count) = self.rule.child(self.layer, role), self.rule.places[role]
        whole, width = Affine(child.weight, child.bias), child.weight.shape[0] // count
        return whole if count == 1 else whole.outputs(slice(index * width, (index + 1) * width))

    def eps(self, role: str = "norm") -> float:
        return self.rule.child(self.layer, role).eps

    def width(self, role: str = "norm") -> int:
        """Of the part's input."""
        return self[role].weight.shape[-1]

    def call(self, arguments: Mapping[str, Any]) -> Any:
        rule = self.rule
        inputs = {role: arguments[x] if isinstance(x, str) else x(arguments) for role, x in rule.inputs.items()}
        settings = {name: x(self.layer) if callable(x) else x for name, x in rule.settings.items()}
        return rule.kind.run(self, **inputs, **settings)
