"""Giving one layer a class whose `forward` is ours, and giving it its own back. Nothing else about it changes."""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from foldspeed.inject.hosts import RULES
from foldspeed.inject.rules import Parts, Rule, parameters_of
from foldspeed.ops import Ops

_SWITCHES = (bool, int, float, str, type(None), type)


def patch(layer: nn.Module, rule: str, backend: str) -> None:
    layer.__class__ = _fused(original_of(layer), rule, backend)


def unpatch(layer: nn.Module) -> None:
    layer.__class__ = original_of(layer)


def original_of(layer: nn.Module) -> Any:
    return vars(type(layer)).get("foldspeed_original", type(layer))


def rule_of(layer: nn.Module) -> Rule | None:
    """The rule that it runs by, if it has been patched."""
    return getattr(type(layer), "foldspeed_rule", None)


@functools.cache
def _fused(original: Any, name: str, backend: str) -> Any:
    rule, ops, defaults = RULES[name], Ops(backend), parameters_of(original.forward)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        if reason := rule.obstacle_in(self) or _obstacle_in_call(rule, arguments):
            warnings.warn(f"{original.__name__} runs its own code, not foldspeed's: {reason}.", stacklevel=4)
            return original.forward(self, *args, **kwargs)
        return Parts(self, rule, ops).call(arguments)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return (empty_layer, (original, name, backend), *original.__reduce_ex__(self, max(2, protocol))[2:])

    def extra_repr(self: nn.Module) -> str:
        return ", ".join(filter(None, (original.extra_repr(self), f"foldspeed={backend}")))

    forward.__signature__, forward.__doc__ = inspect.signature(original.forward), original.forward.__doc__  # type: ignore[attr-defined]
    # torch.compile keeps a few graphs for each code object, and every kind of layer needs its own.
    forward.__code__ = forward.__code__.replace()
    members = {"forward": forward, "__reduce_ex__": reduce, "extra_repr": extra_repr}
    marks = {"foldspeed_original": original, "foldspeed_rule": rule, "__module__": __name__}
    return type(original)(original.__name__, (original,), members | marks)


def empty_layer(original: Any, rule: str, backend: str) -> Any:
    """Pickles call it by this name."""
    return object.__new__(_fused(original, rule, backend))


def _obstacle_in_call(rule: Rule, arguments: Mapping[str, Any]) -> str:
    """Switches for kernels and chunks change no result, but data that the rule does not know may."""
    for name, value in arguments.items():
        if name not in rule.taken and (not isinstance(value, _SWITCHES) or (name in rule.unless and value)):
            return f"it was called with {name}"
    return ""
