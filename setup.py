"""Build the CPU kernels: one plain shared library per instruction set, with no Python or torch headers.

A build that fails is left out and the install goes on, so that a machine with no compiler still gets `tiled`.
"""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

COMMON = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"]
AVX2 = ["-mavx2", "-mfma"]
# GCC 12 takes its own AVX-512 header to read uninitialised values.
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-Wno-uninitialized"]
BF16 = [*AVX512, "-mavx512bf16", "-DFS_BF16"]
X86_BUILDS = {"portable": [], "avx2": AVX2, "avx512": AVX512, "avx512_bf16": BF16, "amx_bf16": [*BF16, "-DFS_AMX"]}
ARM_BUILDS = {"neon": [], "neon_bf16": ["-march=armv8.2-a+bf16", "-DFS_BF16"]}
MACHINES = {"x86_64": X86_BUILDS, "amd64": X86_BUILDS, "aarch64": ARM_BUILDS, "arm64": ARM_BUILDS}
BUILDS = MACHINES.get(platform.machine().lower(), {"portable": []})


class BuildKernels(build_ext):
    def get_ext_filename(self, name: str) -> str:
        # The hyphen keeps Python from taking the file for a module.
        *packages, build = name.split(".")
        return str(Path(*packages, f"kernels-{build}.so"))

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.unlink(missing_ok=True)
        try:
            # The builds share their sources, so each needs a folder of its own for objects.
            folder = str(Path(self.build_temp, extension.name))
            objects = self.compiler.compile(extension.sources, folder, extra_postargs=extension.extra_compile_args)
            self.compiler.link_shared_object(objects, str(target), target_lang="c++")
        except (BaseError, CCompilerError) as error:
            if os.environ.get("CIBUILDWHEEL"):  # A wheel for others must have every build.
                raise
            self.warn(f"leaving out {target.name}: {error}")


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
    ext_modules=[
        Extension(
            f"foldspeed.ops.native.{name}",
            sources=["csrc/all.cpp"],
            extra_compile_args=COMMON + flags,
            optional=True,
        )
        for name, flags in BUILDS.items()
        if os.name == "posix"
    ],
)
