"""Feed damaged files to each reader. Anything but a result or a message for the user is a fault, and so is a hang.

The file at fault stays in the folder that is printed, also after a crash.
"""

import argparse
import faulthandler
import gzip
import io
import itertools
import random
import shutil
import signal
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import gemmi
import numpy as np

from foldspeed.data import read_jobs, read_structure, survey
from foldspeed.data.hits import file_of_hit, hits_in, read_hits
from foldspeed.data.text import read_text
from foldspeed.errors import FoldspeedError, raise_problems

ASSETS = Path(__file__).parents[1] / "tests/assets"
WEIGHTS = ("safetensors", "npz", "pt")
_SECONDS_FOR_A_FILE = 10  # Of the processor's time, which a busy machine does not stretch.
_PDB = """\
EXPDTA    THEORETICAL MODEL
SEQRES   1 A    4  GLY MSE LYS SER
MODRES 1ABC MSE A    1  MET  SELENOMETHIONINE
MODEL        1
HETATM    1  N   MSE A   1       1.000   2.000   3.000  1.00 20.00           N
HETATM    2  CA  MSE A   1       2.000   2.000   3.000  1.00 20.00           C
ATOM      3  CA ALYS A   2       5.800   2.000   3.000  0.50 20.00           C
ATOM      4  CA BLYS A   2       5.700   2.000   3.000  0.50 20.00           C
ATOM      5  CA  SER A   2A      9.600   2.000   3.000  1.00 20.00           C
TER
ATOM      6  CA  GLY     1       9.600   9.000   3.000  1.00 20.00           C
HETATM    7  O   HOH A 101       0.000   0.000   0.000  1.00 20.00           O
ENDMDL
END
"""
_TEXTS = {
    "fasta": ">a one\nMKTA\nYIAK\n; note\n>b\nGS:HM*\n",
    "a3m": "#2,2\t1,1\n>a\nMKTA\n>ss_pred\nCCHH\n>tr|A0A000|X_HUMAN OX=9606\nM-aaTA\n>c\n--T.A\n",
    "sto": "# STOCKHOLM 1.0\n#=GS b DE OX=1\na MK-T\nb M-AT\n\na A\nb .\n#=GC RF xx.xx\n//\n",
    "csv": 'Title\nid,sequence,templatepath\na,MKTA,\n"b, c","GS:HM",x.pdb\n',
    "pdb": _PDB,
    "m8": "101\t4faz_C\t0.9\t60\t3\t0\t1\t60\t1\t60\t1e-9\t99\t60M\n",
    "toml": 'preset = "tiny"\nsteps = 5\naccumulate = 2\n[train]\nschedule = "cosine"\nlearning_rate = 1e-4\n'
    '[tuning]\nfreeze = ["heads"]\n[dataset]\ntemplates = "a"\nmax_template_date = 2021-09-30\n',
}
KINDS = (*_TEXTS, "cif", *WEIGHTS)
_WORDS = [
    *(bytes([x]) for x in b"\n\r\t \0>#*:;-.,'\"?_=[]{}/~019Aa\xff"),
    b"9" * 30,
    b"nan",
    b"-1",
    b"1e999",
    b"\xff\xfe",
]


def sample(kind: str, path: Path) -> bytes:
    if kind == "cif":
        (structure := gemmi.read_pdb_string(_PDB.replace("GLY     1", "GLY B   1"))).setup_entities()
        return structure.make_mmcif_document().as_string().encode()
    if kind in _TEXTS:
        return _TEXTS[kind].encode()
    import torch

    if kind == "safetensors":
        shutil.copy(ASSETS / "stored/run-v1/weights.safetensors", path)
    elif kind == "npz":
        np.savez_compressed(path, **{"alphafold/alphafold_iteration/distogram_head/half_logits//bias": np.zeros(64)})
    else:
        torch.save({"ema": {"params": {"aux_heads.distogram.linear.bias": torch.zeros(64)}}, "epoch": 1}, path)
    return path.read_bytes()


def damaged(clean: bytes, rng: random.Random, span: int) -> bytes:
    data = bytearray(clean)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        start, other = (rng.randint(0, min(len(data), span)) for _ in range(2))
        new = rng.choice(
            [b"", rng.choice(_WORDS), rng.choice(_WORDS), rng.randbytes(2), data[other : other + rng.randint(1, 90)]]
        )
        data[start : start + rng.choice([0, 1, len(new), len(new), rng.randint(0, 90)])] = new * rng.choice(
            [1] * 9 + [300]
        )
    whole = gzip.compress(data, mtime=0) if rng.random() < 0.02 else bytes(data)
    return whole[: rng.randint(0, len(whole))] if rng.random() < 0.05 else whole


def damaged_within(archive: bytes, rng: random.Random) -> bytes:
    """A zip file with right checksums, so that the damage reaches the reader of its first member."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(packed := io.BytesIO(), "w") as new:
        for number, name in enumerate(old.namelist()):
            new.writestr(name, old.read(name) if number else damaged(old.read(name), rng, 2**30))
    return packed.getvalue()


def read(kind: str, path: Path) -> None:
    if kind in WEIGHTS:
        from foldspeed import AlphaFold

        AlphaFold.from_file(path)
    elif kind == "toml":
        from foldspeed.train.command import _of_file

        _of_file(path, 1)
    elif kind == "m8":
        for hit in itertools.chain(hits_in(read_text(path)), *read_hits(path).values()):
            file_of_hit(path.parent, hit)
    elif kind in ("pdb", "cif"):
        raise_problems(survey(path).problems + read_jobs(path).problems)
        assert all(np.isfinite(x.positions).all() for x in read_structure(path))
    else:
        raise_problems((found := read_jobs(path)).problems)
        assert found.jobs


def outcomes(kind: str, folder: Path, seed: int = 0) -> Iterator[str]:
    """The first file is the clean one."""
    rng, clean = random.Random(seed), sample(kind, path := folder / f"case.{kind}")
    span = 8 + int.from_bytes(clean[:8], "little") if kind == "safetensors" else 2**30  # Only its header is parsed.
    for number in itertools.count():
        is_within = clean.startswith(b"PK") and number % 2
        path.write_bytes(damaged_within(clean, rng) if is_within else damaged(clean, rng, span) if number else clean)
        try:
            read(kind, path)
        except FoldspeedError:
            yield "refused"
        else:
            yield "read"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--seconds", type=float, default=600, help="of the processor's time, for each")
    parser.add_argument("--seed", type=int, default=1)
    args, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    print(f"In {folder}", flush=True)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # It shows where a hang is, and ends the process.
    for kind in args.kinds:
        counts, end = Counter[str](), time.process_time() + args.seconds
        for outcome in itertools.takewhile(lambda _: time.process_time() < end, outcomes(kind, folder, args.seed)):  # noqa: B023
            signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_A_FILE)
            counts[outcome] += 1
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(f"{kind}: {counts['read']:,} read, {counts['refused']:,} refused, and no fault.", flush=True)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
