import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import foldspeed as fs
from foldspeed.parallel.launch import count_ranks
from foldspeed.parallel.world import Seat, seat
from tests.support.ranks import on_ranks

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
SRUN |= {"SLURM_JOB_ID": "0", "SLURM_STEP_ID": "3"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
TORCHRUN |= {"MASTER_ADDR": "first", "MASTER_PORT": "7"}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],big1", "gpu07"), ("r[1,3]n[02-04]", "r1n02"), ("x-1,y[1-2]", "x-1")],
)
def test_srun_meets_on_its_first_host(hosts, first):
    assert seat(SRUN | {"SLURM_STEP_NODELIST": hosts}) == Seat(5, 8, 1, 4, first, 15_003)


def test_which_variables_make_a_seat(monkeypatch):
    assert seat(SRUN | TORCHRUN) == Seat(3, 4, 1, 2, "first", 7)
    assert seat({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}) is None  # A batch script, outside srun.
    with pytest.raises(fs.SettingError, match="SLURM_STEP_NODELIST"):
        seat(SRUN)
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert [count_ranks(devices) for devices in (1, 2, 4)] == [1, 4, 4]
    with pytest.raises(fs.SettingError, match="launcher started 4"):
        count_ranks(3)


def one_is_killed():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))


def one_raises():
    if dist.get_rank() == 1:
        raise fs.InputError("some.pdb", "It is bad.")
    time.sleep(3600)


@pytest.mark.ci
@pytest.mark.parametrize(("check", "message"), [(one_is_killed, "Rank 1 was killed"), (one_raises, "some.pdb: It is")])
def test_a_rank_that_fails_ends_the_job_with_its_error(check, message):
    with pytest.raises(fs.FoldspeedError, match=message):
        on_ranks(2, check)
