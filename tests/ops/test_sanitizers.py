"""The op suite again, in a process where every build is compiled with AddressSanitizer and UBSan."""

import os
import subprocess
import sys

import pytest

from foldspeed.ops.native import library
from tests.support.builds import ROOT


def runtime(name):
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    path = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    if not path.startswith("/"):
        pytest.skip(f"the compiler has no {name}")
    return path


@pytest.mark.slow
@pytest.mark.parametrize("build", [*(name for name in library.INSTRUCTION_SETS if "amx" not in name), "wide_amx_bf16"])
def test_the_kernels_are_clean(build):
    # Python does not link the C++ library, whose exceptions the sanitizer must find when it starts.
    settings = {"LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [
        "test_suite.py::test_native_at_any_size_on_any_number_of_threads",
        "test_suite.py::test_results_repeat_bit_for_bit",
        "test_suite.py::test_native_past_the_size_of_every_block",
        "test_operators.py::test_a_kernel_refuses_any_tensor_that_is_too_short_before_it_reads_it",
        "../optim/test_adam.py::test_tensors_that_span_and_share_tasks[our kernel-dtype1-native]",
    ]
    command = [sys.executable, "-m", "pytest", "-qxs", f"--sanitized={build}", *(f"tests/ops/{test}" for test in tests)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    if "passed" not in result.stdout:
        pytest.skip(f"this CPU cannot run {build}")
