"""Builds of the kernels for instruction sets that this CPU may lack, with their vectors emulated."""

import hashlib
import os
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
EMULATED = {"wide": ["-DFS_LANES=16"], "wide_bf16": ["-DFS_LANES=16", "-DFS_BF16_DOT"]}


def compile_build(name, flags):
    """The library, kept under build/ until the sources or the flags change."""
    sources = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in sources) + f"{flags}{torch.backends.cpu.get_cpu_capability()}".encode()
    )
    target = ROOT / "build" / "emulated" / digest.hexdigest()[:16] / f"kernels-{name}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        command = [
            os.environ.get("CXX", "c++"),
            "-std=c++17",
            "-O2",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-Wno-psabi",
        ]
        command += ["-mavx2", "-mfma"] * (torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"))
        partial = target.with_suffix(".partial")
        subprocess.run(
            [*command, *flags, *(path for path in sources if path.suffix == ".cpp"), "-o", partial], check=True
        )
        partial.rename(target)
    return target
