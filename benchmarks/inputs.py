"""Time and memory of reading and featurising at the usual size and ten times that, and of refusing too much."""

import gzip
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

LETTERS = np.frombuffer(b"ARNDCQEGHILKMFPSTWYV", np.uint8)


def records(count: int, length: int) -> Iterable[bytes]:
    rng = np.random.default_rng(0)
    return (b">s%d\n%s\n" % (number, LETTERS[rng.integers(20, size=length)].tobytes()) for number in range(count))


def repeated(start: bytes, part: bytes, megabytes: int) -> Iterable[bytes]:
    return [start, *[part * (10**6 // len(part))] * megabytes]


def stockholm(rows: int, length: int) -> Iterable[bytes]:
    yield b"# STOCKHOLM 1.0\n"
    yield from (b"s%d %s\n" % (number, b"M" * length) for number in range(rows))
    yield b"//\n"


def chain(residues: int) -> Iterable[bytes]:
    """Numbers go round, as in a simulation's files."""
    line = b"ATOM      1  CA  GLY A%4d    %8.3f   0.000   0.000  1.00  0.00\n"
    return (line % (number % 9999 + 1, number % 2 * 3.8) for number in range(residues))


CASES = {
    "20000-rows.a3m": lambda: records(20_000, 300),
    "200000-rows.a3m": lambda: records(200_000, 300),
    "1000-jobs.fasta": lambda: records(1000, 300),
    "10000-jobs.fasta": lambda: records(10_000, 300),
    "too-large.pdb.gz": lambda: repeated(b"", b"REMARK\n", 2000),
    "too-long.pdb.gz": lambda: chain(5_000_000),
    "too-deep.a3m.gz": lambda: repeated(b"", b">\nMKT\n", 500),
    "too-long.a3m.gz": lambda: repeated(b">a\n", b"MKT\n", 500),
    "too-wide.a3m.gz": lambda: repeated(b"", b">a\n" + b"M" * 20_000 + b"\n", 500),
    "too-deep.sto.gz": lambda: stockholm(10_000_000, 30),
    "too-wide.sto.gz": lambda: stockholm(20_000, 20_000),
    "too-long.fasta.gz": lambda: repeated(b">a\n", b"MKT\n", 60),
    "too-many.fasta.gz": lambda: repeated(b"", b">\nM\n", 60),
    "too-many.csv.gz": lambda: repeated(b"id,sequence\n", b"a,M\n", 60),
    "too-many-chains.fasta.gz": lambda: repeated(b">a\n", b"M:", 60),
}


def read(path: Path) -> None:
    """It runs in a process of its own."""
    from foldspeed.config import preset
    from foldspeed.data import read_jobs

    if not path.name.startswith("too"):
        from foldspeed.features import prediction_features, single_sequence, unique_rows

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    found = read_jobs(path)
    for (chain,) in (job.chains for job in found.jobs):
        alignment = unique_rows(chain.alignment or single_sequence(chain.sequence))
        prediction_features(alignment, preset("model_1_ptm").features, recycles=0)
    seconds, grown = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{path.name}: {seconds:.1f} s, {grown / 1e3:.0f} MB.", *(x.message for x in found.problems))


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        for name, parts in CASES.items():
            with gzip.open(Path(work, name), "wb", 1) if name.endswith("gz") else Path(work, name).open("wb") as file:
                file.writelines(parts())
            subprocess.run([sys.executable, __file__, Path(work, name)], check=True)


if __name__ == "__main__":
    read(Path(sys.argv[1])) if sys.argv[1:] else main()
