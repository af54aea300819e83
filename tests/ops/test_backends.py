import re
import shutil
import warnings

import pytest
import torch
import torch.distributed as dist

import foldspeed as fs
from foldspeed.ops import backends, choose, dtype_for
from foldspeed.ops.cases import Case, Shape
from foldspeed.ops.native import library
from tests.support.remote import under_qemu


@pytest.fixture
def reloaded():
    def forget():
        library.load.cache_clear()
        backends._warned.clear()

    forget()
    yield
    forget()


def test_auto_is_native_on_a_cpu():
    assert choose().backend == "native"
    with torch.profiler.profile() as profile:
        Case("transition", Shape(2, 3)).run("auto", torch.float32)
    assert {"foldspeed::transition", "foldspeed::transition_backward"} <= {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("device", "dtype", "reason"),
    [
        ("cpu", torch.float64, "not in float64"),
        ("cpu", torch.float16, "not in float16"),
        ("mps", torch.float32, "(on|for) mps"),
    ],
)
def test_auto_says_why_it_passes_over_native_and_native_raises(device, dtype, reason):
    choice = choose("auto", device, dtype)
    assert choice.backend == "tiled" and re.search(reason, str(choice))
    with pytest.raises(fs.BackendError, match=reason):
        choose("native", device, dtype)


@pytest.mark.parametrize(("content", "reason"), [(None, "C\\+\\+17 compiler"), (b"not a library", "do not load")])
def test_without_kernels_auto_runs_tiled_and_says_so_once(reloaded, monkeypatch, tmp_path, content, reason):
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    if content:
        (tmp_path / "kernels-portable.so").write_bytes(content)
    case = Case("transition", Shape(2, 3))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        found = [case.run("auto", torch.float32)["out"] for _ in range(2)]
    assert len(caught) == 1 and torch.equal(found[0], case.run("tiled", torch.float32)["out"])
    with pytest.raises(fs.BackendError, match=reason):
        fs.accelerate(fs.nn.Transition(8, 2), "native")


def test_a_missing_build_is_passed_over_with_a_warning(reloaded, monkeypatch, tmp_path):
    if choose().detail not in library.X86_BUILDS[1:]:
        pytest.skip("this CPU has only one build for float32")
    library.load.cache_clear()
    shutil.copy(library.FOLDER / "kernels-portable.so", tmp_path)
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    with pytest.warns(RuntimeWarning, match="kernels-(avx|amx)"):
        assert str(choose()) == "native (portable)"


def test_the_instruction_set_can_be_limited(reloaded, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_ISA", library.INSTRUCTION_SETS[0])
    with warnings.catch_warnings(action="error"):
        assert str(choose()) == f"native ({library.INSTRUCTION_SETS[0]})"
    assert dtype_for("auto") == torch.float32


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["wide_amx_bf16"], indirect=True)
def test_auto_precision_is_bf16_with_the_instructions(backend):
    assert dtype_for("auto") == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "level"), [("neoverse-n1", 0), ("max", 1)])
def test_arms_bfloat16_is_taken_only_where_the_cpu_has_it(cpu, level):
    assert under_qemu("qemu_neon", cpu).cpu_level == level


def test_a_dtensor_is_refused(tmp_path):
    from torch.distributed.tensor import DeviceMesh, Replicate, distribute_tensor

    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        layer = fs.nn.Transition(8, 2)
        layer.expand.weight = torch.nn.Parameter(
            distribute_tensor(layer.expand.weight, DeviceMesh("cpu", [0]), [Replicate()])
        )
        with pytest.raises(TypeError, match="DTensor"):
            layer(torch.zeros(2, 3, 8))
    finally:
        dist.destroy_process_group()
