"""`lightning.pytorch` and `pytorch_lightning` are one program with two sets of classes. Ours are joined to either."""

import functools
import importlib
import importlib.util
from abc import ABCMeta
from operator import attrgetter
from typing import Any

from foldspeed import extras

PACKAGES: dict[str, Any] = {
    name: importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
}
if not PACKAGES:
    raise ImportError(extras.lacking("lightning", "foldspeed.lightning"))


def package_of(instance: object) -> str:
    modules = [kind.__module__ for kind in type(instance).__mro__]
    return next(name for name in PACKAGES if any(module.startswith(f"{name}.") for module in modules))


@functools.cache
def joined(ours: type, package: str, theirs: str) -> Any:
    """A class of our name, that has Lightning's class `theirs` behind ours. Its instances can be pickled."""

    def reduce(self: Any, protocol: int) -> Any:
        made = object.__reduce_ex__(self, max(2, protocol))
        return (_empty, (ours, package, theirs), *made[2:]) if type(self) is kind else made

    bases = ours, attrgetter(theirs)(PACKAGES[package])
    names = {"__module__": ours.__module__, "__doc__": ours.__doc__, "__reduce_ex__": reduce}
    kind = ABCMeta(ours.__name__.lstrip("_"), bases, names | {"package": package})
    return kind


def _empty(ours: type, package: str, theirs: str) -> Any:
    return object.__new__(joined(ours, package, theirs))
