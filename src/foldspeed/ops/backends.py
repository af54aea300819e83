"""Which backend runs, and why another does not."""

import warnings
from typing import NamedTuple

import torch

from foldspeed.errors import BackendError, SettingError
from foldspeed.ops.native import library
from foldspeed.ops.triton import cards, trust

BACKENDS = ("auto", "native", "triton", "tiled", "reference")
FUSED = {"cpu": "native", "cuda": "triton"}  # What `auto` would like on each kind of device.

_warned: set[str] = set()


class Choice(NamedTuple):
    """The backend that `choose` takes. Print it to see why."""

    backend: str
    detail: str = ""  # The instruction set of `native` or the card of `triton`, or why `auto` passed that over.

    def __str__(self) -> str:
        return f"{self.backend} ({self.detail})" if self.detail else self.backend


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise SettingError(f"There is no backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")


def choose(
    backend: str = "auto",
    device: torch.device | str = "cpu",
    *dtypes: torch.dtype,
    op: str | None = None,
    training: bool = False,
) -> Choice:
    """The backend that `backend` means for tensors of these dtypes. One asked for by name runs or raises.

    For an `op`, which computes in the last dtype, `auto` takes `triton` only once that has passed a check on the card.
    """
    check_name(backend)
    if backend in ("tiled", "reference"):
        return Choice(backend)
    device = torch.device(device)
    fused = FUSED.get(device.type) if backend == "auto" else backend
    if fused is None:
        return Choice("tiled", f"there are no fused kernels for {device.type}")
    detail, reason, is_mendable = (_native if fused == "native" else _triton)(device, dtypes)
    if reason and backend != "auto":
        raise BackendError(f"The `{fused}` backend cannot run: {reason}. The `tiled` backend runs anywhere.")
    if reason:
        if is_mendable:
            _warn_once(reason, f"foldspeed is using its slower `tiled` backend. `{fused}` cannot run: {reason}.")
        return Choice("tiled", f"`{fused}` cannot run: {reason}")
    if not op or (backend, fused) != ("auto", "triton"):
        return Choice(fused, detail)
    if doubt := trust.doubt(op, device, dtypes[-1], training, cards.takes_tf32(device, dtypes[-1])):
        reason = f"`triton`'s {op} failed its check on {detail}: {doubt}"
        _warn_once(op, f"{reason}. The slower `tiled` takes its place. Please report what `foldspeed verify` prints.")
        return Choice("tiled", reason)
    return Choice(fused, detail)


def _native(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> tuple[str, str, bool]:
    """-> the detail; why it cannot run; and whether that is the fault of the installation."""
    if device.type != "cpu":
        return "", f"it runs on CPUs, not on {device.type}", False
    if unsupported := [dtype for dtype in dtypes if dtype not in library.DTYPES]:
        return "", f"it computes in float32 and bfloat16, not in {str(unsupported[0]).removeprefix('torch.')}", False
    if isinstance(builds := library.load(), str):
        return "", builds, True
    return builds[torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32].name, "", False


def _triton(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> tuple[str, str, bool]:
    if isinstance(card := cards.card(device), str):
        return "", card, torch.cuda.is_available()
    return card.name, cards.obstacle(device, dtypes) or "", False


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
