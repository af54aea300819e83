import contextlib
import importlib.util
import os

import pytest
import torch

from tests.support.devices import device_of

# isort: split
from foldspeed.ops.native import library
from tests.support import interpreter
from tests.support.builds import ARM, EMULATED, compile_build, compile_sanitized
from tests.support.faults import forgetful, planted  # noqa: F401
from tests.support.remote import under_qemu


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton"):
        if not importlib.util.find_spec("triton"):
            pytest.skip("Triton is not installed")
        interpreter.prepare()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["FOLDSPEED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--sanitized", help="the build that stands in for `native`; see tests/ops/test_sanitizers.py")


@pytest.fixture(autouse=True)
def _sanitized(request, monkeypatch):
    if name := request.config.getoption("--sanitized"):
        if name not in EMULATED:
            _skip_unless_it_runs(name)
        _stand_in(library.Build(compile_sanitized(name)), monkeypatch)


def _skip_unless_it_runs(name):
    best = library.INSTRUCTION_SETS.index(library.build_for(torch.bfloat16).name)
    if name not in library.INSTRUCTION_SETS[: best + 1]:
        pytest.skip(f"this CPU cannot run {name}")


def _stand_in(build, monkeypatch):
    single = library.build_for(torch.float32) if build.name.endswith("bf16") else build
    monkeypatch.setattr(library, "load", lambda: {torch.float32: single, torch.bfloat16: build})


@pytest.fixture
def on_its_device(backend):
    """Tensors that the test makes are on the device of its backend."""
    with device_of(backend) if device_of(backend).type != "cpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def backend(request, monkeypatch):
    """For indirect use: a backend's name, or the name of a build, which then stands in for `native`."""
    name = request.param
    if name in EMULATED:
        build = library.Build(compile_build(name, EMULATED[name]))
    elif name in ARM:
        build = under_qemu(name)
    elif name in (*library.X86_BUILDS, *library.ARM_BUILDS):
        _skip_unless_it_runs(name)
        build = library.Build(library.FOLDER / f"kernels-{name}.so")
    else:
        return name
    _stand_in(build, monkeypatch)
    return "native"
