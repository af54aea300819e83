"""Choosing the backend of our own layers, and putting other people's on our ops."""

import logging
import warnings
from typing import TypeVar

from torch import nn

from foldspeed.inject.patching import patch, rule_of, unpatch
from foldspeed.inject.survey import Report, report, survey
from foldspeed.nn import Layer
from foldspeed.ops import Ops, choose, device_for

__all__ = ["Report", "accelerate", "report", "restore"]

log = logging.getLogger(__name__)

_Module = TypeVar("_Module", bound=nn.Module)


def accelerate(module: _Module, backend: str = "auto") -> _Module:
    """Run every layer in `module` that foldspeed knows on `backend`. It works in place, and returns the module.

    It knows its own, and those of OpenFold, OpenFold 3, ESMFold, ESMFold2, Boltz and Protenix. Parameters keep their
    names and identity. `foldspeed.inject.report` says what was replaced, and `restore` undoes it. The backend is
    "auto", "native", "triton", "tiled" or "reference". One that this machine lacks raises at once.
    """
    choose(backend, device_for("auto", backend))
    own, found = [layer for layer in module.modules() if isinstance(layer, Layer)], list(survey(module))
    for layer in own:
        layer.ops = Ops(backend)
    for x in found:
        if x.rule:
            patch(x.layer, x.rule, backend)
        elif rule_of(x.layer):
            unpatch(x.layer)
    summary = Report({x.name: x.kind for x in found if x.rule}, {x.name: x.reason for x in found if not x.rule})
    if not own and not found:
        warnings.warn(f"{type(module).__name__} has no layer that foldspeed knows, and is unchanged.", stacklevel=2)
    elif any(x.disagrees for x in found) or not (own or summary.replaced):
        warnings.warn(f"foldspeed left layers of {type(module).__name__} as they were.\n{summary}", stacklevel=2)
    elif found:
        log.info("%s", summary)
    return module


def restore(module: _Module) -> _Module:
    """Undo `accelerate`, in place."""
    for layer in module.modules():
        if isinstance(layer, Layer):
            vars(layer).pop("ops", None)
        elif rule_of(layer):
            unpatch(layer)
    return module
