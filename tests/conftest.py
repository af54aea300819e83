import pytest
import torch

from foldspeed.ops.native import library
from tests.support.builds import EMULATED, compile_build


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch):
    """For indirect use: a backend's name, or the name of a build, which then stands in for `native`."""
    name = request.param
    if name in EMULATED:
        build = library.Build(compile_build(name, EMULATED[name]))
    elif name in library.INSTRUCTION_SETS:
        best = library.INSTRUCTION_SETS.index(library.build_for(torch.bfloat16).name)
        if library.INSTRUCTION_SETS.index(name) > best:
            pytest.skip(f"this CPU cannot run {name}")
        build = library.Build(library.FOLDER / f"kernels-{name}.so")
    else:
        return name
    single = library.build_for(torch.float32) if name.endswith("bf16") else build
    monkeypatch.setattr(library, "load", lambda: {torch.float32: single, torch.bfloat16: build})
    return "native"
