"""Loading the build that suits this CPU, and calling its kernels."""

import ctypes
import functools
import os
import platform
import struct
import warnings
from pathlib import Path

import torch
from torch import Tensor

from foldspeed.ops.arguments import Variable

DTYPES = {torch.float32: 1, torch.bfloat16: 2}
X86_BUILDS, ARM_BUILDS = ("portable", "avx2", "avx512", "avx512_bf16", "amx_bf16"), ("neon", "neon_bf16")
# A CPU that runs one runs all before it.
INSTRUCTION_SETS = ARM_BUILDS if platform.machine().lower() in ("aarch64", "arm64") else X86_BUILDS
FOLDER = Path(__file__).parent

_TENSOR, _CALL, _INTEGER, _REAL = (struct.Struct(layout) for layout in ("Q7q", "Q2q", "q", "d"))
_ABSENT = bytes(_TENSOR.size)
_HUGE_PAGES_FROM = 2**22

Field = Variable | Tensor | int | float | None


def _describe(x: Tensor | None) -> bytes:
    if x is None:
        return _ABSENT
    if not x.is_cpu or x.dtype not in DTYPES or x.ndim > 3:
        raise ValueError(f"The native kernels cannot take a {x.ndim}-axis {x.dtype} tensor on {x.device}.")
    if x.numel() and not x.data_ptr():
        raise ValueError(f"The native kernels cannot take a {type(x).__name__} that has no memory of its own.")
    missing = 3 - x.ndim
    return _TENSOR.pack(x.data_ptr(), DTYPES[x.dtype], *(1,) * missing, *x.shape, *(0,) * missing, *x.stride())


def _encode(field: Field) -> bytes:
    if isinstance(field, Variable):
        return _describe(field.value) + _describe(field.grad)
    if isinstance(field, int):
        return _INTEGER.pack(field)
    return _REAL.pack(field) if isinstance(field, float) else _describe(field)


@functools.cache
def _parallel_for() -> int:
    """The address of torch's own parallel loop. A pool of our own would fight with torch's for the cores."""
    address = ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value
    assert address is not None
    return address


class Build:
    """The kernels, compiled for one instruction set."""

    def __init__(self, path: Path) -> None:
        self.name = path.stem.removeprefix("kernels-")
        self.functions = ctypes.CDLL(str(path))
        _parallel_for()
        if not self.functions.foldspeed_self_test():
            raise OSError(f"{path} computes wrong results on this CPU")

    def call(self, kernel: str, backward: bool, *fields: Field) -> None:
        """Run a kernel. The fields are those of its `Arguments` struct, in order, after `call`."""
        data = _CALL.pack(_parallel_for(), torch.get_num_threads(), backward) + b"".join(map(_encode, fields))
        function = getattr(self.functions, f"foldspeed_{kernel}")
        function.restype = ctypes.c_char_p
        if (problem := function(data, ctypes.c_int64(len(data)))) == b"out of memory":
            raise MemoryError(f"{kernel}: out of memory")
        if problem:
            raise ValueError(f"{kernel}: {problem.decode()}.")

    def fresh(self, x: Tensor) -> Tensor:
        """Prepare a tensor that has just been allocated. It may write to it."""
        if x.nbytes >= _HUGE_PAGES_FROM:
            self.call("touch", False, x.data_ptr(), x.nbytes)
        return x


@functools.cache
def load() -> dict[torch.dtype, Build] | str:
    """The best build for each compute dtype, or why there is none. FOLDSPEED_ISA names the highest to consider."""
    limit = os.environ.get("FOLDSPEED_ISA") or INSTRUCTION_SETS[-1]
    if limit not in INSTRUCTION_SETS:
        return f"FOLDSPEED_ISA is {limit!r}, which is none of {', '.join(INSTRUCTION_SETS)}"
    paths = [FOLDER / f"kernels-{name}.so" for name in INSTRUCTION_SETS[: INSTRUCTION_SETS.index(limit) + 1]]
    if not paths[0].exists():
        return "its kernels were not built. Install a C++17 compiler, then install foldspeed again"
    try:
        single = half = Build(paths[0])
    except (OSError, AttributeError) as error:
        return f"its kernels do not load ({error})"
    for path in paths[1 : single.functions.foldspeed_cpu_level(len(paths) - 1) + 1]:
        try:
            half = Build(path)
        except OSError as error:
            warnings.warn(f"foldspeed is passing over its faster kernels: {error}", RuntimeWarning, stacklevel=2)
        else:
            single = single if half.name.endswith("bf16") else half
    return {torch.float32: single, torch.bfloat16: half}


def build_for(dtype: torch.dtype) -> Build:
    if isinstance(builds := load(), str):
        raise RuntimeError(f"The native backend cannot run: {builds}.")
    return builds[dtype]
