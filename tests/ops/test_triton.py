"""What `triton` has beside its equations: offsets, tuning, the first-use check and compiling for other cards."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foldspeed as fs
from foldspeed.files import cache_folder
from foldspeed.ops import choose
from foldspeed.ops.cases import FAR, OPS, Case, Shape
from foldspeed.ops.comparison import relative_errors
from foldspeed.ops.triton import cards, findings, tiles, trust
from tests.support.calls import Calls
from tests.support.devices import HAS_GPU, TRITON_DEVICE, triton
from tests.support.errors import assert_within
from tests.support.models import ASSETS

pytestmark = [triton, pytest.mark.usefixtures("forgetful")]
SMALL = Shape(3, 5, residual=True)


def run(op, backend, shape=SMALL, dtype=torch.float32, **options):
    return Case(op, shape, device=TRITON_DEVICE).run(backend, dtype, **options)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("strided", [False, True], ids=["rows", "columns"])
def test_offsets_past_2_to_the_31_from_strides_that_fit_32_bits(op, strided):
    near = replace(SMALL, strided=strided)
    case = Case(op, replace(near, far=True), device=TRITON_DEVICE)
    for options in ({}, {"gradients": False, "inplace": True}):
        found, x = case.run("triton", torch.float16, **options), next(iter(case.leaves.values()))
        assert x.stride(0) < FAR < x.stride(0) * (len(x) - 1)
        assert_within(relative_errors(found, run(op, "triton", near, torch.float16, **options)), 1e-3)


@pytest.mark.parametrize("op", ["transition", "triangle_multiplication"])
def test_in_place_at_a_width_that_takes_two_programs(op):
    shape = Shape(2, 3, width=300, residual=True)
    found, truth = (run(op, name, shape, gradients=False, inplace=True) for name in ("triton", "reference"))
    assert_within(relative_errors(found, truth), 1e-5)


def test_a_weight_of_the_wrong_shape_is_named():
    layer = fs.accelerate(fs.nn.Transition(8, 2), "triton").to(TRITON_DEVICE)
    with pytest.raises(ValueError, match=r"the norm weight has shape \[8\], but the rest need \[9\]"):
        layer(torch.zeros(2, 3, 9, device=TRITON_DEVICE))


@pytest.mark.skipif(HAS_GPU, reason="there is no interpreter")
def test_the_interpreter_is_not_let_near_bfloat16():
    with pytest.raises(fs.BackendError, match="wrongly in bfloat16"):
        run("transition", "triton", dtype=torch.bfloat16)


def test_without_triton_auto_takes_tiled_and_the_name_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "extra `triton`" in str(choose("auto", TRITON_DEVICE)) and choose("auto", "mps").backend == "tiled"
    with pytest.raises(fs.BackendError, match="extra `triton`"):
        choose("triton", TRITON_DEVICE)


def test_a_triton_that_does_not_start_is_one_reason_for_all_ops(monkeypatch):
    import triton

    def fail(_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="A100", major=8, minor=0))
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(fail))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler") as caught:
        assert {choose("auto", "cuda", torch.bfloat16, op=op).backend for op in OPS} == {"tiled"}
    assert len(caught) == 1


def operators_of(function):
    with Calls() as calls:
        function()
    return {operator.name() for operator, _ in calls.seen}


def test_auto_checks_an_op_once_and_a_later_process_remembers(forgetful, monkeypatch):
    layer = fs.nn.Transition(8, 2).to(TRITON_DEVICE)
    x, state = torch.randn(2, 3, 8, device=TRITON_DEVICE), torch.get_rng_state()
    # A checkpoint counts the tensors that are saved, and would notice those of the check.
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert torch.equal(state, torch.get_rng_state())
    (path,) = cache_folder().iterdir()
    assert json.loads(path.read_text())["checks"] == {"transition torch.float32 training": ""}
    forgetful()
    monkeypatch.setattr(trust, "_miss", None)
    assert operators_of(lambda: layer(x)) == {"foldspeed::transition"}


@pytest.mark.parametrize(
    ("fault", "message", "in_prediction"),
    [
        ("forward", "its result errs by", True),
        ("backward", "its gradient of .* errs by", False),
        ("compile", "does not run", True),
    ],
)
def test_auto_turns_away_from_a_faulty_kernel_and_says_so_once(planted, fault, message, in_prediction):
    planted(fault)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        found = [run("transition", "auto") for _ in range(2)]
    assert len([x for x in caught if "verify" in str(x.message)]) == 1
    assert all(map(torch.equal, found[1].values(), run("transition", "tiled").values()))
    assert (not operators_of(lambda: run("transition", "auto", gradients=False))) == in_prediction
    assert choose("auto", TRITON_DEVICE, torch.float32, op="pair_bias").backend == "triton"
    # An error may be gone next time: the user may have installed a C compiler.
    remembered = findings.findings(cards.card(TRITON_DEVICE)).checks
    assert ("transition torch.float32 training" in remembered) == (fault != "compile")


@pytest.mark.parametrize(
    "content", [b"", b"\xff{", b"[]", b'{"format": 2, "checks": {"a": ""}}', b'{"format": 1, "checks": 3}']
)
def test_findings_that_cannot_be_read_are_found_again(tmp_path, content):
    (path := tmp_path / "findings.json").write_bytes(content)
    known = findings.Findings(cards.card(TRITON_DEVICE), path)
    assert known.checks == known.tiles == {}
    known.checks["b"] = ""
    known.save()
    assert findings.Findings(known.card, path).checks == {"b": ""}


def test_findings_of_format_1_open():
    tuned, checked = (
        findings.Findings(cards.card(TRITON_DEVICE), ASSETS / f"stored/findings-1{name}.json")
        for name in ("", "-checks")
    )
    assert tuned.tiles["attend narrow torch.bfloat16 2 (128, 0) 4 32 32 False ieee"] == [64, 64, 0, 4, 3]
    assert list(checked.checks.values()) == [""]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path / "file/below"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*foldspeed.*")
        assert choose("auto", TRITON_DEVICE, torch.float32, op="pair_bias").backend == "triton"


def test_tuning_runs_once_for_all_lengths_and_processes_and_spares_the_tensors(forgetful, monkeypatch):
    from foldspeed.ops.triton import launching

    slow, fast, timed, launched = tiles.Tile(32, 16, 32, 4, 1), tiles.Tile(16, 32, 32, 4, 1), [], []
    launch = launching.Call.run

    def milliseconds(call, tile):
        launch(call, tile)
        timed.append(tile)
        return 1 if tile == fast else 2

    monkeypatch.setattr(tiles, "candidates", lambda *_: [slow, fast])
    monkeypatch.setattr(launching, "milliseconds", milliseconds)
    monkeypatch.setattr(launching, "LARGE", 20)
    monkeypatch.setattr(launching.Call, "run", lambda call, tile, _: launched.append(tile) or launch(call, tile))
    for n in (7, 16, 33, 2):
        found, truth = (
            run("transition", name, replace(SMALL, n=n), gradients=False, inplace=True)
            for name in ("triton", "reference")
        )
        assert_within(relative_errors(found, truth), 1e-5)
        forgetful()
    assert timed == [slow, fast] and launched == [fast, fast, fast, slow]


def test_a_setting_that_does_not_fit_is_passed_over(monkeypatch):
    from triton.runtime.errors import OutOfResources

    from foldspeed.ops.triton import launching

    launch, fitting = launching.Call.run, [tiles.LAST_RESORT]

    def run_if_it_fits(call, tile, _):
        if tile not in fitting:
            raise OutOfResources(2, 1, "shared memory")
        launch(call, tile)

    monkeypatch.setattr(launching.Call, "run", run_if_it_fits)
    truth = run("gated_attention", "reference", dtype=torch.float64)
    assert_within(relative_errors(run("gated_attention", "triton"), truth), 1e-5)
    fitting.clear()
    with pytest.raises(fs.BackendError, match=r"shared memory.*Use the `tiled` backend"):
        run("gated_attention", "triton")


def compile_kernels(*arguments, before=""):
    tools = ASSETS.parents[1] / "tools"
    script = f"import compile_kernels\n{before}\ncompile_kernels.main()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tools), *sys.path])}
    return subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments",
    [
        "--targets sm_80 sm_90 sm_100 gfx942 --precisions bf16 --workloads block --defaults --kernels attend finish",
        *(
            pytest.param(f"--targets {target}", marks=pytest.mark.slow)
            for target in ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942")
        ),
    ],
)
def test_every_setting_compiles_and_fits(arguments):
    result = compile_kernels(*arguments.split())
    faults = [line for line in result.stdout.splitlines() if "FAULT" in line]
    assert result.returncode == 0 and result.stdout.endswith(", 0 with a fault.\n"), (faults, result.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "precision", "fault"),
    [
        ("tiles.candidates = lambda *_: [tiles.Tile(128, 128, 128, 8, 5)]", "bf16", "does not fit"),
        ("tiles.candidates = lambda *_: [tiles.Tile(128, 128, 32, 2, 1)]", "bf16", "spills by default"),
        ("launching.Launcher.precision = property(lambda _: 'ieee', lambda *_: None)", "fp32", "misses the tensor"),
    ],
    ids=["fit", "spill", "cores"],
)
def test_the_tool_finds_each_fault(before, precision, fault):
    arguments = f"--targets sm_89 --precisions {precision} --workloads block --kernels weight_gradient --defaults"
    result = compile_kernels(*arguments.split(), before=f"from foldspeed.ops.triton import launching, tiles\n{before}")
    assert result.returncode == 1 and f"FAULT: {fault}" in result.stdout, result.stdout + result.stderr
