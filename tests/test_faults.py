"""A full disk or Ctrl-C, at any write, leaves only whole files, and the same command then ends as usual."""

import errno
import itertools
import os
import resource
import signal

import pytest

import foldspeed as fs
from foldspeed.files import append_line, output_folder
from tests.support.models import ASSETS

DEMO, WEIGHTS = ASSETS.parents[1] / "examples/demo", ASSETS / "stored/run-v1/weights.safetensors"
FAULTS = {"full disk": lambda: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "Ctrl-C": KeyboardInterrupt}
TIMED = ("log.txt", "metrics.jsonl", ".lock")


def train(out):
    fs.train(DEMO, out, weights=WEIGHTS, steps=1, crop=8, freeze="*", unfreeze="heads")


def predict(out):
    (path := out.parent / "two.fasta").write_text(">a\nMKTAYIAK\n>b\nGSHMLEDP\n")
    fs.predict(path, out, WEIGHTS, msa_mode="single_sequence", num_recycle=0)


def files(out):
    return {x.name: x.read_bytes() for x in out.glob("*") if x.is_file() and x.name not in TIMED}


@pytest.mark.parametrize("stride", [pytest.param(4, marks=pytest.mark.ci), pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", [train, predict])
def test_at_any_write(command, fault, stride, tmp_path, monkeypatch):
    monkeypatch.setattr("foldspeed.extras.has", lambda _: False)
    sync, writes = os.fsync, itertools.count()
    monkeypatch.setattr(os, "fsync", lambda _: next(writes))
    command(tmp_path / "clean")
    clean = files(tmp_path / "clean")
    for first in range(stride - 1, next(writes), stride):
        out, calls = tmp_path / str(first), itertools.count()

        def failing(_, first=first, calls=calls):
            if (number := next(calls)) == first or (number > first and fault == "full disk"):
                raise FAULTS[fault]()

        monkeypatch.setattr(os, "fsync", failing)
        with pytest.raises((OSError, KeyboardInterrupt, fs.FoldspeedError)):
            command(out)
        left = {name: x for name, x in files(out).items() if name != "summary.csv" and not name.startswith(".")}
        assert left.items() <= clean.items() and not list(out.rglob("*.partial"))
        monkeypatch.setattr(os, "fsync", sync)
        command(out)
        assert files(out) == clean


@pytest.mark.parametrize("command", [train, predict])
def test_a_folder_that_is_in_use_or_cannot_be_made(command, tmp_path):
    with output_folder(tmp_path / "out"), pytest.raises(fs.InputError, match="Another run"):
        command(tmp_path / "out")
    (tmp_path / "file").write_text("Mine.")
    with pytest.raises(fs.InputError, match="cannot be the output folder"):
        command(tmp_path / "file")
    assert not files(tmp_path / "out") and (tmp_path / "file").read_text() == "Mine."


def test_a_line_that_does_not_fit_leaves_no_part(tmp_path):
    append_line(path := tmp_path / "log.txt", "first")
    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9, limit[1]))
    try:
        with pytest.raises(OSError, match=r"log\.txt"):
            append_line(path, "second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_text() == "first\n"
