"""Builds of the kernels for instruction sets that this CPU may lack."""

import functools
import hashlib
import os
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "csrc/all.cpp"

# The tiles of AVX-512 and of AMX, with their instructions written out in plain C++.
EMULATED = {
    "wide": ["-DFS_EMULATED"],
    "wide_bf16": ["-DFS_EMULATED", "-DFS_BF16"],
    "wide_amx_bf16": ["-DFS_EMULATED", "-DFS_BF16", "-DFS_AMX"],
}
# Arm's own instructions, for QEMU.
ARM = {"qemu_neon": [], "qemu_neon_bf16": ["-march=armv8.2-a+bf16", "-DFS_BF16"]}
ARM_COMPILER, ARM_ROOT = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"


def compile_file(name, source, flags, compiler=None):
    """The compiled file, kept under build/ until the sources or the flags change."""
    command = [compiler or os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-Wno-psabi", *flags]
    if compiler is None and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        command += ["-mavx2", "-mfma"]
    sources = sorted({source, *(path for path in (ROOT / "csrc").rglob("*") if path.is_file())})
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + str(command).encode())
    target = ROOT / "build" / "emulated" / digest.hexdigest()[:16] / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}.partial")
        subprocess.run([*command, source, "-o", partial], check=True)
        partial.rename(target)
    return target


def compile_build(name, flags, compiler=None):
    return compile_file(f"kernels-{name}.so", LIBRARY, ["-shared", "-fPIC", "-fvisibility=hidden", *flags], compiler)


@functools.cache
def compile_sanitized(name):
    checks = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    if name in EMULATED:
        return compile_build(name, [*EMULATED[name], *checks])
    with mock.patch("setuptools.setup"):
        flags = runpy.run_path(str(ROOT / "setup.py"))["BUILDS"][name]
    return compile_build(name, [*flags, *checks], os.environ.get("CXX", "c++"))
