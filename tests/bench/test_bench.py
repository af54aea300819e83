"""What `bench` runs, counts and writes. No test here depends on how long anything takes."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from foldspeed import bench
from foldspeed.bench import OPS, Case, Side, peer, running, subjects, worker
from foldspeed.bench.arithmetic import flop
from foldspeed.cli import app
from foldspeed.ops.comparison import relative_errors
from foldspeed.report import plot_scaling
from tests.support.errors import assert_within

SMALL = ("--device", "cpu", "--preset", "tiny", "--sequences", 5, "--precision", "fp32", "--threads", 1, "--repeats", 2)
each_mode = pytest.mark.parametrize("mode", ["forward", "training"])


def run(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@each_mode
@pytest.mark.parametrize("subject", [*OPS, "block"])
def test_the_arithmetic_is_what_torch_counts_in_the_plain_equations(subject, mode):
    case = Case(subject, mode, "fp32", 7, 5)
    built = subjects.build(case, Side("reference", 1), torch.float32)
    with FlopCounterMode(display=False) as counter:
        built.run()
    of_masks = 2 * 7 * 7 * 5 * (subject in ("outer_product_mean", "block"))
    assert flop(case, recomputes=False) == counter.get_total_flops() - of_masks


def test_a_block_is_216_gflop_and_recomputation_adds_less_than_one_more_pass():
    forward, training = (flop(Case("block", mode, "fp32", 256, 128), True) for mode in ("forward", "training"))
    assert round(forward / 1e9) == 216 and 3 * forward < training < 4 * forward


@each_mode
@pytest.mark.parametrize("subject", [*OPS, "block"])
def test_every_side_and_every_run_computes_the_same(subject, mode):
    case = Case(subject, mode, "fp32", 9, 5, "tiny")
    truth = subjects.build(case, Side("reference", 1), torch.float64).run()
    built = subjects.build(case, Side("native", 1), torch.float32)
    for _ in range(2):
        built.restore()
        assert_within(relative_errors(built.run(), truth), 1e-4)


@each_mode
@pytest.mark.parametrize("subject", ["block", "attention"])
def test_torchs_own_attention_computes_what_we_do(subject, mode):
    case = Case(subject, mode, "fp32", 9, 5, "tiny")
    truth = subjects.build(case, Side("reference", 1), torch.float64).run()
    assert_within(relative_errors(subjects.build(case, Side("sdpa", 1), torch.float32).run(), truth), 1e-4)


@each_mode
@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not peer.version(), reason="OpenFold is not installed")
def test_the_peer_computes_what_we_do(mode, chunk):
    case = Case("block", mode, "fp32", 9, 5)
    truth = subjects.build(case, Side("reference", 1), torch.float64).run()
    assert_within(relative_errors(subjects.build(case, Side("openfold", 1, chunk), torch.float32).run(), truth), 1e-4)


def test_without_the_peer_it_says_so_and_writes_a_table_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(peer, "version", lambda: None)
    files = ("--json", tmp_path / "a.json", "--plot", tmp_path / "a.PNG")
    result = run("block", "--mode", "training", "--residues", "8, 12", *SMALL, *files)
    assert result.exit_code == 0 and "the baseline is `reference`" in result.stdout
    assert "block, training, fp32, 5 × 12" in result.stdout
    found = json.loads((tmp_path / "a.json").read_text())
    assert found["format"] == 1 and (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    results = found["results"]
    assert [(x["residues"], x["side"]) for x in results] == [(n, x) for n in (8, 12) for x in ("native", "reference")]
    for x in results:
        assert len(x["times"]) == 2 and x["seconds"] == min(x["times"]) and 0 < x["error"] < 1e-4
        assert x["share"] == pytest.approx(x["flop"] / x["seconds"] / x["matmul_rate"])
    assert results[0]["speedup"] == results[1]["seconds"] / results[0]["seconds"] and results[1]["speedup"] is None


@pytest.mark.slow
def test_the_whole_model():
    plan = bench.plan(["model"], residues=[30], sequences=5, precisions=["fp32"], against=["tiled"], preset="tiny")
    results = bench.run(plan, repeats=1).results
    assert len(results) == 4 and all(len(x.times) == 1 and 0 < x.error < 1e-3 for x in results)
    assert {x.error_residues for x in results} == {24}


def test_a_plot_with_no_point_to_show_is_still_drawn(tmp_path):
    failed = bench.Result(Case("block", "forward", "fp32", 8, 4), Side("native", 1), failure="out of memory")
    plot_scaling([failed.to_json()], tmp_path / "a.svg")
    assert "<svg" in (tmp_path / "a.svg").read_text()


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="this system cannot forget a peak")
def test_the_peak_is_that_of_the_run_alone(monkeypatch):
    subject = subjects.Subject(lambda: {"sum": torch.ones(2**25).sum()}, [])
    monkeypatch.setattr(worker, "_loaded", [(Case("block", "forward", "fp32", 8, 4), subject)])
    torch.ones(2**26)
    assert worker.first_run(None)[1] == pytest.approx(2**27, rel=0.25)


def test_a_side_that_runs_out_of_memory_or_dies_is_reported():
    with running._process(1) as call:
        with pytest.raises(running._Failure, match="out of memory"):
            call(torch.empty, 2**50)
        with pytest.raises(running._Failure, match="died, with status 3"):
            call(os._exit, 3)


def test_a_side_that_holds_a_lock_ends_without_a_warning():
    script = (
        "from foldspeed.bench import running\n"
        "with running._process(1) as call:\n"
        "    call(exec, 'import multiprocessing, sys; sys.held = multiprocessing.Lock()')"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["blocks"], 2, "There is no subject 'blocks'"),
        (["--residues", "1e3"], 2, "whole numbers"),
        (["--threads", "0"], 2, "Give 1 or more"),
        (["--repeats", "0"], 2, "Give 1 or more"),
        (["--against", "openfold"], 2, "pip install"),
        (["--preset", "large"], 2, "There is no preset"),
        (["--plot", "a.jpeg2"], 2, "must end in"),
        (["--json", "no/such/folder.json"], 1, "cannot be written"),
    ],
)
def test_a_mistake_is_refused_before_any_work(arguments, status, message, monkeypatch):
    monkeypatch.setattr(peer, "version", lambda: None)
    monkeypatch.setattr(running, "_process", None)
    result = run(*arguments)
    assert result.exit_code == status and message in result.stderr
