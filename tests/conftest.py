import pytest
import torch

from foldspeed.ops.native import library
from tests.support.builds import ARM, EMULATED, compile_build
from tests.support.remote import under_qemu


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch):
    """For indirect use: a backend's name, or the name of a build, which then stands in for `native`."""
    name = request.param
    if name in EMULATED:
        build = library.Build(compile_build(name, EMULATED[name]))
    elif name in ARM:
        build = under_qemu(name)
    elif name in (*library.X86_BUILDS, *library.ARM_BUILDS):
        best = library.INSTRUCTION_SETS.index(library.build_for(torch.bfloat16).name)
        if name not in library.INSTRUCTION_SETS[: best + 1]:
            pytest.skip(f"this CPU cannot run {name}")
        build = library.Build(library.FOLDER / f"kernels-{name}.so")
    else:
        return name
    single = library.build_for(torch.float32) if name.endswith("bf16") else build
    monkeypatch.setattr(library, "load", lambda: {torch.float32: single, torch.bfloat16: build})
    return "native"
