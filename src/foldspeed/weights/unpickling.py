"""Reading a file of `torch.save` without running any of it.

`weights_only` refuses a Lightning checkpoint for the settings and callbacks in it. Here those become inert stand-ins.
"""

import pickle
import pickletools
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
            return lambda data, start, shape, strides, *_: _tensor(data, start, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


def _tensor(data: Any, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """One that repeats its values is no weight, and a copy of it could take all memory."""
    tensor = torch._utils._rebuild_tensor(data, start, shape, strides)
    return tensor if tensor.nbytes <= tensor.untyped_storage().nbytes() else _Inert()


def _check(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """torch reads a damaged tensor without a word. zipfile holds it to its checksum, if it was saved with one."""
    if not member.CRC:
        del member.CRC
    with archive.open(member) as file:
        if member.filename.endswith("data.pkl"):
            _check_sizes(file.read())
        while file.read(2**24):
            pass


def _check_sizes(pickled: bytes) -> None:
    """The unpickler allocates what a length or a place in its memo asks for, before it finds that the file lacks it."""
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(pickled):
            raise pickle.UnpicklingError(f"{operation.name} {argument} is past its end")


def read_pickled(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):  # torch would run it.
                raise InputError(path, "This is a TorchScript program, not a file of weights. Give a state dict.")
            for member in archive.infolist():
                _check(archive, member)
        module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        return torch.load(path, "cpu", module, weights_only=False, mmap=True)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(path, f"The file is damaged or cut short ({str(error)[:200]}). Get it again.") from error
