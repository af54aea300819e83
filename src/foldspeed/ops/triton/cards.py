"""Whether Triton can run on a device, and which kind of GPU that is."""

import functools
import importlib
from typing import NamedTuple

import torch

from foldspeed import extras

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST = (3, 6)


class Card(NamedTuple):
    name: str
    family: str  # One of `tiles.FAMILIES`.
    versions: str  # Of all that decides which code runs on it.
    interpreted: bool = False


def family_of(major: int, minor: int) -> str:
    """Of an NVIDIA compute capability. Those without a name of their own have 100 KB of shared memory."""
    return "ampere" if (major, minor) == (8, 0) else {9: "hopper", 10: "blackwell"}.get(major, "small")


@functools.cache
def card(device: torch.device) -> Card | str:
    """The device as the kernels see it, or why they cannot run there."""
    if device.type not in ("cpu", "cuda"):
        return f"it runs on NVIDIA's and AMD's GPUs, not on {device.type}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU"
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        return extras.lacking("triton", "it")
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST:
        return f"it needs Triton {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {triton.__version__}"
    versions = f"Triton {triton.__version__}, torch {torch.__version__}"
    if triton.knobs.runtime.interpret:
        return Card("Triton's interpreter", "small", versions, interpreted=True)
    if device.type == "cpu":
        return "it runs on GPUs, and on a CPU only in Triton's interpreter (TRITON_INTERPRET=1)"
    own = torch.cuda.get_device_properties(device)
    if not torch.version.hip and own.major < 8:
        return f"it needs compute capability 8.0 (A100, RTX 30) or later, and {own.name} has {own.major}.{own.minor}"
    try:
        triton.runtime.driver.active.get_current_device()  # It first compiles some C.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return f"Triton does not start ({reason}). It needs a C compiler and Python's headers"
    return Card(own.name, "cdna" if torch.version.hip else family_of(own.major, own.minor), versions)


def obstacle(device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if isinstance(found := card(device), str):
        return found
    for dtype in dtypes:
        if dtype not in DTYPES:
            return f"it computes in float32, bfloat16 and float16, not in {str(dtype).removeprefix('torch.')}"
        if dtype == torch.bfloat16 and found.interpreted:
            return "Triton's interpreter computes wrongly in bfloat16"
    return None


def takes_tf32(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    """Whether torch has been told that products of float32 may round their operands to 10 bits."""
    return dtype == torch.float32 and device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
