"""The commands on several devices, against one."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.train import Trainer
from tests.support.models import ASSETS, TEMPLATES, example, small_config
from tests.support.ranks import on_ranks

STEPS, SETTINGS = 12, {"batch_size": 2, "precision": "fp32", "device": "cpu"}
PLANS = [{"devices": 2}, {"dap": 2}, {"devices": 2, "zero": 3}, {"devices": 4, "dap": 2, "zero": 3}]


def losses(out):
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True) if (out / "metrics.jsonl").exists() else []
    return [json.loads(line)["loss"] for line in lines if line.endswith("\n")]


@pytest.fixture
def start(tmp_path):
    # At `tiny`'s own rate, random weights make rounding grow past 1e-3 in 12 steps, between 1 and 2 threads too.
    config = replace(small_config(), train=replace(small_config().train, learning_rate=5e-4))
    randomise(fs.AlphaFold(config)).save(tmp_path / "start.safetensors")
    return tmp_path / "start.safetensors"


@pytest.fixture
def expected(data, start, tmp_path):
    return lambda steps=STEPS: pytest.approx(
        losses(fs.train(data, tmp_path / "one", weights=start, steps=steps, **SETTINGS).parent), rel=1e-3
    )


@pytest.fixture
def arguments(data, start, tmp_path):
    flags = ["--batch-size", "2", "--precision", "fp32", "--device", "cpu"]
    return ["train", str(data), str(tmp_path / "out"), "--weights", str(start), *flags]


@contextmanager
def running(*command, **environment):
    with subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition, *processes):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.002)


def children(process):
    return [
        int(x) for task in Path(f"/proc/{process.pid}/task").iterdir() for x in (task / "children").read_text().split()
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    "plan",
    [pytest.param(plan, marks=pytest.mark.ci if plan is PLANS[1] else pytest.mark.slow) for plan in PLANS],
    ids=str,
)
def test_the_same_losses_and_weights_and_one_device_goes_on(data, start, expected, tmp_path, plan):
    seen = []
    weights = fs.train(data, tmp_path / "out", weights=start, steps=STEPS, on_step=seen.append, **SETTINGS, **plan)
    assert [line["loss"] for line in seen] == losses(tmp_path / "out") == expected()
    ours, theirs, first = (
        torch.nn.utils.parameters_to_vector(fs.AlphaFold.from_file(path).parameters())
        for path in (weights, tmp_path / "one", start)
    )
    assert (ours - theirs).norm() < 0.05 * (theirs - first).norm()
    assert losses(fs.train(data, tmp_path / "out", steps=STEPS + 2, device="cpu").parent) == expected(STEPS + 2)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"devices": 3, "dap": 2}, "3, is not a multiple of dap 2"),
        ({"devices": 2}, "batch of 1 does not divide among 2 .* --dap 2"),
        ({"devices": 4, "batch_size": 6}, "multiple of 4, .* --dap 2"),
        ({"zero": 4}, "no ZeRO stage 4"),
        ({"devices": 0}, "cannot be 0"),
    ],
)
def test_an_impossible_plan_is_refused_before_any_work(data, tmp_path, plan, message):
    with pytest.raises(fs.SettingError, match=message):
        fs.train(data, tmp_path / "out", **plan)
    assert not (tmp_path / "out").exists()


def test_a_damaged_checkpoint_gives_way_to_the_one_before(data, start, expected, tmp_path):
    for steps in (1, 2):
        fs.train(data, tmp_path / "out", weights=start, steps=steps, **SETTINGS)
    before, last = sorted((tmp_path / "out/checkpoint").glob("*/*.safetensors"))
    shutil.copy(before, last)
    with pytest.warns(RuntimeWarning, match=f"{last}: .* from another save"):
        fs.train(data, tmp_path / "out", steps=3, device="cpu")
    assert losses(tmp_path / "out") == expected(3)


@pytest.mark.parametrize(
    ("version", "plan"), [(2, {}), *(pytest.param(x, {"dap": 2, "zero": 3}, marks=pytest.mark.slow) for x in (1, 2))]
)
def test_a_stored_run_resumes_as_version_1_does_on_one_device(tmp_path, version, plan):
    found = []
    for name, settings in ((1, {}), (version, plan)):
        out = shutil.copytree(ASSETS / f"stored/run-v{name}", tmp_path / str(len(found)))
        found.append(
            losses(fs.train(ASSETS.parents[1] / "examples/demo", out, steps=6, device="cpu", **settings).parent)
        )
    assert found[1] == pytest.approx(found[0], rel=1e-3) and len(found[0]) == 6


@pytest.mark.slow
def test_sigterm_saves_and_sigkill_at_any_moment_loses_nothing(arguments, expected, tmp_path):
    out, chance = tmp_path / "out", random.Random(0)
    command = "-m", "foldspeed", *arguments, "--steps"
    with running(*command, 1000, "--dap", 2) as process:
        wait_until(lambda: losses(out), process)
        process.terminate()
        assert process.wait() == 130
    assert json.loads((max((out / "checkpoint").iterdir()) / "manifest.json").read_text())["values"]["steps"] == len(
        losses(out)
    )

    for turn, plan in enumerate(
        (["--devices", 2, "--zero", 3], ["--devices", 4, "--dap", 2], ["--dap", 2], ["--devices", 2])
    ):
        goal = len(losses(out)) + 2
        stale = set((out / "checkpoint").glob(".partial-*/rank*"))
        with running(*command, goal, *plan) as process:
            if turn % 2:
                wait_until(lambda goal=goal: len(losses(out)) == goal - 1, process)
                time.sleep(chance.random() / 20)
            else:
                wait_until(lambda stale=stale: set((out / "checkpoint").glob(".partial-*/rank*")) - stale, process)
            ranks = children(process)
            os.kill(process.pid if turn < 2 else ranks[-1], signal.SIGKILL)
            assert process.wait() == (-signal.SIGKILL if turn < 2 else 1)
        wait_until(lambda ranks=ranks: not any(map(is_alive, ranks)))
    with running(*command, steps := len(losses(out)) + 3) as process:
        assert process.wait() == 0
    assert losses(out) == expected(steps)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
def test_two_torchrun_agents_carry_on_after_a_worker_is_killed(arguments, expected, tmp_path):
    agent = "-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", 3, "--local-addr", "127.0.0.1"
    meeting = "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-id", "test"
    command = *agent, *meeting, "-m", "foldspeed", *arguments, "--steps", STEPS, "--zero", 3
    with ExitStack() as stack:
        agents = [stack.enter_context(running(*command, GLOO_SOCKET_IFNAME="lo")) for _ in range(2)]
        wait_until(lambda: len(losses(tmp_path / "out")) >= 2, *agents)
        os.kill(children(agents[1])[0], signal.SIGKILL)
        assert len(losses(tmp_path / "out")) < STEPS and [each.wait(200) for each in agents] == [0, 0]
    assert losses(tmp_path / "out") == expected()


@pytest.mark.slow
def test_under_the_variables_of_srun(arguments, expected, tmp_path):
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_JOB_ID": "1"}
    job |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0", "MASTER_PORT": str(free_port())}
    job |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = "-m", "foldspeed", *arguments, "--steps", 3, "--dap", 2
    with ExitStack() as stack:
        tasks = [stack.enter_context(running(*command, **job, SLURM_PROCID=rank)) for rank in "01"]
        assert [each.wait(200) for each in tasks] == [0, 0]
    assert losses(tmp_path / "out") == expected(3)


@pytest.mark.slow
def test_ranks_with_jobs_of_their_own_are_refused(data, start, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = "-m", "foldspeed", "predict", data / "d.a3m", tmp_path / "out", "--weights", start, "--device", "cpu"
    with ExitStack() as stack:
        tasks = [stack.enter_context(running(*command, "--seed", rank, **job, RANK=rank)) for rank in "01"]
        assert [each.wait(200) for each in tasks] == [2, 2] and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_prediction(data, start, tmp_path):
    settings = {"templates": TEMPLATES, "num_recycle": 1, "precision": "fp32", "device": "cpu"}
    (one,), (many,) = (fs.predict(data / "d.a3m", tmp_path / str(n), start, dap=n, **settings) for n in (1, 2))
    assert many.structure_path.is_file() and many.ptm == pytest.approx(one.ptm, rel=1e-4)
    torch.testing.assert_close((many.chain.positions, many.pae), (one.chain.positions, one.pae), rtol=0, atol=2e-3)


def spoilt_on_rank_1():
    trainer = Trainer(fs.parallelize(randomise(fs.AlphaFold(small_config())), find_unused_parameters=False))
    batch, before = example(small_config(), (), 0), {name: x.clone() for name, x in trainer.state().items()}
    trainer.step([batch | {"chi_angles": batch["chi_angles"] * (torch.nan if trainer.place[0] else 1)}], 2)
    assert [[name for name, x in terms.items() if x != x] for terms in trainer.terms] == [[], ["loss", "chi"]]
    assert all(torch.equal(x, before[name]) for name, x in trainer.state().items())


@pytest.mark.slow
def test_all_ranks_skip_a_step_that_one_spoils_and_know_the_example_and_the_term():
    on_ranks(2, spoilt_on_rank_1)


@pytest.mark.slow
def test_ranks_that_find_the_weights_at_different_paths_resume_together(data, start, expected, tmp_path):
    fs.train(data, tmp_path / "out", weights=start, steps=1, **SETTINGS)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = "-m", "foldspeed", "train", data, tmp_path / "out", "--steps", 2, "--device", "cpu", "--weights"
    paths = {"0": start, "1": shutil.copy(start, tmp_path / "elsewhere.safetensors")}
    with ExitStack() as stack:
        tasks = [stack.enter_context(running(*command, path, **job, RANK=rank)) for rank, path in paths.items()]
        assert [each.wait(200) for each in tasks] == [0, 0]
    assert losses(tmp_path / "out") == expected(2)
