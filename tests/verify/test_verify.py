import re

import pytest
import torch
from typer.testing import CliRunner

from foldspeed import verify
from foldspeed.cli import app
from foldspeed.ops.cases import OPS, Case, Shape
from foldspeed.ops.native import engine
from foldspeed.verify import checks, planning
from tests.support.devices import HAS_GPU, TRITON_DEVICE, needs_gpu, triton
from tests.support.interpreter import take_wide_tiles


def run(*arguments):
    return CliRunner().invoke(app, ["verify", *arguments], catch_exceptions=False)


def test_it_prints_the_machine_a_table_and_what_it_left_out():
    result = run("transition", "--quick", "--device", "cpu", "--backend", "native,tiled", "--precision", "fp32,fp16")
    assert result.exit_code == 0 and f"torch: {torch.__version__}" in result.stdout
    assert "`native` is not checked in fp16: it computes in float32 and bfloat16" in result.stdout
    assert re.search(r"tiled on cpu +fp32 +fp16 *\ntransition +\d\.\de-0\d \d+% +\d", result.stdout)
    assert "6 checks passed, 0 missed" in result.stdout


def test_by_default_it_plans_every_op_and_a_block_and_says_why_a_backend_is_missing(monkeypatch):
    monkeypatch.setattr("foldspeed.ops.triton.cards.card", lambda _: "it has been mislaid")
    plan = verify.plan(device="cpu")
    assert "`triton` is not checked in fp32, bf16, fp16: it has been mislaid." in plan.notes
    for backend in ("native", "tiled", "reference"):
        own = {(x.op, x.size) for x in plan.checks if (x.backend, x.precision) == (backend, "fp32")}
        assert own == {("block", "small")} | {(op, x) for op in OPS for x in ("awkward", "small", "large", "far")}


@pytest.mark.ci
def test_native_passes_whole():
    result = run("--backend", "native", "--precision", "fp32")
    assert result.exit_code == 0 and "33 checks passed" in result.stdout


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_gradient_is_a_miss(monkeypatch, factor):
    launch = engine.launch

    def wrong(op, each):
        launch(op, each)
        if each.backward:
            each.inputs[-2].grad.mul_(factor)

    monkeypatch.setattr(engine, "launch", wrong)
    result = run("transition", "--quick", "--backend", "native", "--precision", "fp32")
    assert result.exit_code == 1 and "the gradient of contract.weight errs by" in result.stdout


def test_a_lack_of_memory_is_said_and_is_no_miss(monkeypatch):
    monkeypatch.setattr(Case, "run", lambda *_, **__: torch.empty(2**50))
    result = run("transition", "--quick", "--backend", "native", "--precision", "fp32")
    assert result.exit_code == 1 and "0 checks passed, 0 missed, 2 skipped" in result.stdout


def test_a_backend_that_had_no_memory_does_not_pass_on_anothers_checks(monkeypatch):
    real = Case.run
    monkeypatch.setattr(Case, "run", lambda *x, **options: torch.empty(2**50) if "tiled" in x else real(*x, **options))
    result = run("transition", "--quick", "--backend", "native,tiled", "--precision", "fp32")
    assert result.exit_code == 1 and "2 checks passed, 0 missed, 2 skipped" in result.stdout


@triton
@pytest.mark.parametrize("fault", [None, "forward", "backward", "compile"])
def test_a_fault_in_a_triton_kernel_is_a_miss(planted, fault, monkeypatch):
    monkeypatch.setattr(planning, "_SHARED_OUT", ())  # Another process would not have the fault.
    take_wide_tiles(monkeypatch)
    if fault:
        planted(fault)
    result = run("transition", "--quick", "--backend", "triton", "--precision", "fp32")
    assert result.exit_code == bool(fault) and ("MISS: triton, transition, fp32" in result.stdout) == bool(fault)


@triton
@pytest.mark.parametrize("precision", ["fp32", "fp16", pytest.param("bf16", marks=needs_gpu)])
def test_a_whole_block_on_triton(precision, monkeypatch):
    take_wide_tiles(monkeypatch)
    shape = Shape(18, 20) if HAS_GPU else Shape(5, 7)
    outcome = checks.examine(verify.Check("triton", TRITON_DEVICE, precision, "block", "small", shape))
    assert not (outcome.missed or outcome.skipped) and outcome.error > 0, outcome


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["transitions"], 2, "There is no op 'transitions'"),
        (["--precision", "fp8"], 2, "There is no precision"),
        (["--device", "gpu"], 2, "Choose one of: auto, cpu, cuda"),
        (["--device", "cuda:99"], 2, "There is no device 'cuda:99'"),
        (["--backend", "native", "--precision", "fp16"], 1, "not in float16"),
    ],
)
def test_a_mistake_is_refused(arguments, status, message):
    result = run(*arguments)
    assert result.exit_code == status and message in result.stderr
