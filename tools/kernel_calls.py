"""The launches that real layers make, caught before they run, and compiled for any GPU with none at hand."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import foldspeed as fs
from foldspeed.ops.cases import OPS, Case, Shape
from foldspeed.ops.triton import cards, engine
from foldspeed.ops.triton.launching import Call, Launcher
from foldspeed.ops.triton.tiles import Tile


class Target(NamedTuple):
    family: str
    gpu: GPUTarget
    shared: int  # Bytes that one program may have.


TARGETS = {
    "sm_80": Target("ampere", GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_89": Target("small", GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm_90": Target("hopper", GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": Target("blackwell", GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": Target("cdna", GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _block(device: str, dtype: torch.dtype, n: int, config: Any, rows: int) -> None:
    block = fs.accelerate(fs.nn.EvoformerBlock(config), "triton").to(device)
    inputs = [
        torch.randn(size, n, width, device=device, dtype=dtype) for size, width in ((rows, config.width), (n, 128))
    ]
    _train(block, dtype, inputs)


def _train(module: torch.nn.Module, dtype: torch.dtype, inputs: list[torch.Tensor]) -> None:
    for x in module.parameters():
        torch.nn.init.normal_(x, std=x.shape[-1] ** -0.5)
    with fs.ops.autocast(dtype, inputs[0].device):
        outputs = module(*(x.requires_grad_() for x in inputs), *(x.new_ones(x.shape[:2]).float() for x in inputs))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.autograd.backward(outputs, [torch.randn_like(x) for x in outputs])


def _templates(device: str, dtype: torch.dtype, n: int) -> None:
    block = fs.accelerate(fs.nn.PairBlock(fs.Config().templates.pair), "triton").to(device)
    _train(block, dtype, [torch.randn(n, n, 64, device=device, dtype=dtype)])
    q, k, v = (
        torch.randn(n * n // 4, keys, 4, 16, device=device, dtype=dtype, requires_grad=True) for keys in (1, 4, 4)
    )
    fs.attention(q, k, v, mask=torch.ones(4, dtype=torch.bool, device=device), backend="triton").backward(q.detach())


def _others(device: str, dtype: torch.dtype, n: int) -> None:
    """Widths and options that AlphaFold does not have, so that every size of every kernel is met."""
    wide = Shape(n // 16, n, width=256, heads=4, head_width=64, other=True, residual=True)
    for shape in (wide, replace(wide, width=384, heads=2, head_width=128)):
        for op in ("attention", "triangle_multiplication", "transition"):
            Case(op, shape, device=device).run("triton", dtype)
    Case(OPS[0], replace(wide, rows=n, n=16, head_width=32), device=device).run("triton", dtype)
    Case("pair_bias", replace(wide, width=1024), device=device).run("triton", dtype)


WORKLOADS: dict[str, Callable[[str, torch.dtype, int], None]] = {
    "block": lambda *where: _block(*where, fs.Config().msa, 128),
    "extra": lambda *where: _block(*where, fs.Config().extra_msa, 2 * where[2]),
    "templates": _templates,
    "others": _others,
}


def describe(call: Call) -> str:
    """It is the same at any length."""
    widths = " ".join(f"{name}={value}" for name, value in call.constants.items() if name != "PRECISION")
    absent = sum(1 << i for i, argument in enumerate(call.arguments) if argument is None)
    return f"{widths} absent={absent:x}"


@functools.cache
def calls_of(workload: str, precision: str, family: str, device: str = "cpu", n: int = 32) -> dict[str, Call]:
    """On a CPU nothing is launched, and the tensors only give their types and strides."""
    found: dict[str, Call] = {}
    launch = Launcher.__call__

    def catch(launcher: Launcher, call: Call, tokens: int) -> None:
        if "PRECISION" in call.kernel.arg_names:
            call.constants["PRECISION"] = launcher.precision
        found.setdefault(f"{call.kernel.__name__} {call.size} {describe(call)}", call)
        if device != "cpu":
            launch(launcher, call, 0)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Launcher, "__call__", catch))
        stack.enter_context(mock.patch.object(engine, "_stream", lambda _: None))  # Nothing is replayed.
        if device == "cpu":
            stack.enter_context(mock.patch.object(cards, "card", lambda _: cards.Card("none", family, "")))
        WORKLOADS[workload](device, DTYPES[precision], n)
    return found


class _Driver(NamedTuple):
    """As much of one as compiling needs. Triton keeps its compiled kernels by device, so the target is the device."""

    gpu: GPUTarget

    def get_current_device(self) -> GPUTarget:
        return self.gpu

    def get_current_target(self) -> GPUTarget:
        return self.gpu

    def get_current_stream(self, _: object) -> int:
        return 0


def compiled(call: Call, tile: Tile, gpu: GPUTarget) -> Any:
    triton.runtime.driver.set_active(_Driver(gpu))
    return call.kernel.warmup(*call.positional(), grid=(1,), **call.keywords(tile))


class Figures(NamedTuple):
    registers: int
    spilled: int  # Bytes for each thread.
    shared: int
    tensor_memory: int  # Columns, of Blackwell's 512.
    products: str  # The instructions: "" if there is no matrix product, and "FMA" if one misses the tensor cores.


def figures(kernel: Any) -> Figures:
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        patterns = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
        usage = code
    else:
        code, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
    products = "+".join(sorted(set(re.findall(r"\b(wgmma|mma\.sync|tcgen05\.mma|v_mfma)", code))))
    if re.search(r"tt\.dot .*-> tensor<[^>]*#blocked", kernel.asm["ttgir"]) or (
        "tt.dot " in kernel.asm["ttir"] and not products
    ):
        products = "FMA"
    return Figures(registers, spilled, kernel.metadata.shared, getattr(kernel.metadata, "tmem_size", 0) or 0, products)
