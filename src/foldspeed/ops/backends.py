"""Which backend runs, and why another does not."""

import functools
import warnings
from typing import NamedTuple

import torch

from foldspeed.errors import BackendError, SettingError
from foldspeed.ops.native import library

BACKENDS = ("auto", "native", "tiled", "reference")


class Choice(NamedTuple):
    backend: str
    detail: str = ""  # The instruction set of `native`, or why `auto` passed it over.

    def __str__(self) -> str:
        return f"{self.backend} ({self.detail})" if self.detail else self.backend


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise SettingError(f"There is no backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")


def choose(backend: str = "auto", device: torch.device | str = "cpu", *dtypes: torch.dtype) -> Choice:
    """The backend that `backend` means for tensors of these dtypes. One asked for by name runs or raises."""
    check_name(backend)
    if backend in ("tiled", "reference"):
        return Choice(backend)
    kind, unsupported = torch.device(device).type, [dtype for dtype in dtypes if dtype not in library.DTYPES]
    if kind != "cpu":
        reason = f"it runs on CPUs, not on {kind}"
    elif unsupported:
        reason = f"it computes in float32 and bfloat16, not in {str(unsupported[0]).removeprefix('torch.')}"
    elif isinstance(builds := library.load(), str):
        reason = builds
        if backend == "auto":
            _warn_once(f"foldspeed is using its slower `tiled` backend. `native` cannot run: {reason}.")
    else:
        return Choice("native", builds[torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32].name)
    if backend == "native":
        raise BackendError(f"The `native` backend cannot run: {reason}. The `tiled` backend runs anywhere.")
    return Choice("tiled", f"`native` cannot run: {reason}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
