"""How long a step waits for its data, and how indexing grows with the number of files.

The files are made up: variants of a real protein in families of ten, each a structure with its alignment.
"""

import argparse
import gzip
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from foldspeed.protein.residues import ALPHABET, THREE_LETTERS

PACKAGED = Path(__file__).parents[1] / "tests/assets/packaged"


def backbone(name: str) -> list[list[str]]:
    """The lines of each residue."""
    residues: dict[str, list[str]] = {}
    for line in gzip.decompress((PACKAGED / "structures" / name).read_bytes()).decode().splitlines():
        if line.startswith("ATOM") and line[12:17] in (" N   ", " CA  ", " C   ", " O   "):
            residues.setdefault(line[22:27], []).append(line[:66])
    return list(residues.values())


def make_files(folder: Path, count: int, protein: str, rows: int, copies: int = 1) -> None:
    """So many files, half of them structures. Each of those has its chain `copies` times."""
    rng, residues, letters = np.random.default_rng(0), backbone(protein), np.array([*ALPHABET[:20]])
    folder.mkdir()

    def variants(sequence: np.ndarray, count: int) -> np.ndarray:
        shape = count, len(sequence)
        return np.where(rng.random(shape) < 0.2, letters[rng.integers(20, size=shape)], sequence)

    for number in range(count // 2):
        if number % 10 == 0:
            founder = letters[rng.integers(20, size=len(residues))]
        (query,) = variants(founder, 1)
        atoms = [
            (x[:17] + THREE_LETTERS[y] + " ", x[22:]) for lines, y in zip(residues, query, strict=True) for x in lines
        ]
        text = "".join(f"{start}{chain}{end}\n" for chain in "ABCDEFGHIJKLMNOPQRST"[:copies] for start, end in atoms)
        (folder / f"{number}.pdb").write_text(text)
        (folder / f"{number}.a3m").write_text(
            "".join(f">\n{''.join(x)}\n" for x in (query, *variants(query, rows - 1)))
        )


def read(folder: Path) -> None:
    """All that `train` does with its data before the first step. It runs in a process of its own."""
    from foldspeed.config import Config
    from foldspeed.data.index import index_of
    from foldspeed.train.gathering import gather
    from foldspeed.train.settings import Plan, Run

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with index_of(folder) as index:
        dataset, found = gather(folder, folder / "out", Plan(Config(), Run()), index)
    lines, _ = [json.dumps(x) for x in found.lines()], dataset.fingerprint
    seconds, grown = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{len(lines):,} chains, {len({*found.clusters}):,} clusters, {seconds:.1f} s, {grown / 1e3:.0f} MB")


def indexing(work: Path, counts: list[int], copies: int) -> None:
    for count in counts:
        make_files(folder := work / f"files-{count}", count, "d1cih__.pdb.gz", 20, copies)
        for turn in ("first", "again"):
            print(f"{count:,} files, {turn}: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--read", folder], check=True)


def starting(work: Path, count: int) -> None:
    """A later start on so many files of one chain. They are links to 2,000, whose entries in the index are copied."""
    from foldspeed.data import read_training_set
    from foldspeed.data.index import index_of, stamp_of

    make_files(folder := work / "links", 4000, "d1cih__.pdb.gz", 5)
    read_training_set(folder)
    with index_of(folder) as index:
        for path in sorted(folder.glob("*.pdb")):
            names = [str(path), *(f"{path.with_suffix('')}_{number}.pdb" for number in range(1, count // 2000))]
            for name in names[1:]:
                os.link(path, name)
            index.files |= dict.fromkeys(names, [stamp_of((str(path),)), *index.files[str(path)][1:]])  # noqa: RUF024
        index.used, index.has_changed = set(index.files), True
    for turn in ("clustering", "again"):
        print(f"{count:,} links, {turn}: ", end="", flush=True)
        subprocess.run([sys.executable, __file__, "--read", folder], check=True)


def waiting(work: Path, preset: str, steps: int, crop: int | None, workers: list[int]) -> None:
    import foldspeed as fs

    make_files(folder := work / "deep", 40, "1a5z_A.pdb.gz", 2000)
    for count in workers:
        lines: list[dict[str, float]] = []
        flags = {"preset": preset, "steps": steps, "crop": crop, "workers": count, "validation_fraction": 0}
        fs.train(folder, work / f"run-{count}", on_step=lines.append, **flags)
        waited, whole = (statistics.fmean(x[key] for x in lines[1:]) for key in ("data_seconds", "seconds"))
        first = f"The first waited {lines[0]['data_seconds']:.1f} s."
        print(f"{preset}, {count} workers: {waited * 1e3:.1f} ms of {whole:.2f} s, {waited / whole:.2%}. {first}")


def main() -> None:
    if sys.argv[1:2] == ["--read"]:
        return read(Path(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, nargs="*", default=[2500, 5000, 10_000, 20_000])
    parser.add_argument("--copies", type=int, default=1, help="chains in each structure, up to 20")
    parser.add_argument("--links", type=int, default=200_000, help="files for the time of a later start, or 0")
    parser.add_argument("--workers", type=int, nargs="*", default=[0, 1])
    parser.add_argument("--preset", default="tiny", help="the default has the shortest steps, and so waits the most")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--crop", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["FOLDSPEED_CACHE"] = work
        indexing(Path(work), args.files, args.copies)
        if args.links:
            starting(Path(work), args.links)
        return waiting(Path(work), args.preset, args.steps, args.crop, args.workers) if args.workers else None


if __name__ == "__main__":
    main()
