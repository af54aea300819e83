"""Reading a file of `torch.save` without running any of it.

`weights_only` refuses a Lightning checkpoint for the settings and callbacks in it. Here those become inert stand-ins.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from foldspeed.errors import InputError


class _Inert:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> "_Inert":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _nothing


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made anew, since a pickle can set attributes of whatever it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda data, start, shape, strides, *_: torch._utils._rebuild_tensor(data, start, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


def read_pickled(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):  # torch would run it.
                raise InputError(path, "This is a TorchScript program, not a file of weights. Give a state dict.")
        module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        return torch.load(path, "cpu", module, weights_only=False, mmap=True)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(path, f"The file is damaged or cut short ({str(error)[:200]}). Get it again.") from error
