"""A job's files, under ColabFold's names. They are made in a hidden folder, and come into the open when all are there.

The last is `JOB.done.txt`, which has the digest of the job's inputs, the names of its files and its rows of the table.
"""

import json
import os
import re
import secrets
import shutil
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from foldspeed.data import read_structure
from foldspeed.errors import InputError
from foldspeed.files import write_text
from foldspeed.predict.folding import Prediction
from foldspeed.predict.scores import from_json

VERSION = 1
DONE = ".done.txt"
_RANKED = re.compile(r"(.*)_(?:unrelaxed|relaxed|scores|all|single_repr|pair_repr)_rank_\d+_")
_ENDINGS = ("_coverage.png", "_plddt.png", "_pae.png", "_predicted_aligned_error_v1.json", "_pae_afdb.json")
_MORE_ENDINGS = ("_template_domain_names.json", ".html", ".result.zip", DONE)
_CURE = "Choose another folder, or pass --overwrite-existing-results."


def files_by_job(out: Path) -> dict[str, list[str]]:
    """The files in a folder that have the names of results, whoever wrote them."""
    found = defaultdict(list)
    for name in os.listdir(out):  # noqa: PTH208
        ending = next((x for x in (*_ENDINGS, *_MORE_ENDINGS) if name.endswith(x)), None)
        if job := name.removesuffix(ending) if ending else ranked[1] if (ranked := _RANKED.match(name)) else None:
            found[job].append(name)
    return found


def read_record(path: Path) -> dict[str, Any] | None:
    """None if there is none, or it is another program's."""
    try:
        record = json.loads(path.read_bytes())
        if record["version"] > VERSION:
            raise InputError(path, f"Its format is version {record['version']}, which is newer. Upgrade foldspeed.")
        is_whole = all(Path(name).name == name for name in record["files"]) and {"inputs", "rows"} <= record.keys()
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return record if is_whole else None


class Results:
    def __init__(self, out: Path, job: str, inputs: str) -> None:
        self.out, self.job, self.inputs = out, job, inputs
        self.done, self._begun = out / f"{job}{DONE}", out / f".{job}.begun.txt"
        self.replaces: list[str] = []

    def is_finished(self, there: list[str], overwrite: bool) -> bool:
        """`there` has the job's files in the folder. It raises if they are of something else and must stay."""
        record = read_record(self.done) or read_record(self._begun)
        is_same = record is not None and record["inputs"] == self.inputs
        if there and not is_same and not overwrite:
            raise InputError(self.out / min(there), f"It is from other inputs, weights or settings. {_CURE}")
        self.replaces = [*there, *(record["files"] if record else ())]
        if not record or overwrite or not self.done.exists():
            return False
        return all((self.out / name).exists() for name in record["files"])

    def check_alignment(self, text: str, inputs: Collection[Path], overwrite: bool) -> bool:
        """Whether `JOB.a3m` is ours to write. It may be one of the batch's `inputs`, which are resolved paths."""
        if not (path := self.out / f"{self.job}.a3m").exists():
            return True
        if path.resolve() in inputs:
            return False
        if overwrite or path.name in self.replaces or path.read_bytes() == text.encode():
            return True
        raise InputError(path, f"This job's alignment would be written over it. {_CURE}")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        (folder := self.out / f".{secrets.token_hex(6)}.partial").mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, folder: Path, rows: list[dict[str, Any]], as_zip: bool) -> None:
        files = sorted(folder.iterdir())
        if as_zip:
            with zipfile.ZipFile(packed := folder / f"{self.job}.result.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for path in files:
                    archive.write(path, path.name)
            files = [packed]
        record = {"version": VERSION, "inputs": self.inputs, "files": [x.name for x in files], "rows": rows}
        write_text(self._begun, json.dumps(record) + "\n")  # A rerun then knows that half-moved files are its own.
        for name in (self.done.name, *(x for x in self.replaces if not x.endswith(".a3m"))):
            (self.out / name).unlink(missing_ok=True)
        for path in files:
            path.replace(self.out / path.name)
        self._begun.replace(self.done)

    def named(self, ranked: list[Prediction], rows: list[dict[str, Any]]) -> Prediction:
        """The best, with the rest in it. In a zip file they have no paths."""
        found = []
        for x, row in zip(ranked, rows, strict=True):
            paths = [self.out / name for name in (row["file"], _of_rank(row, "scores", "json"))]
            structure, scores = (path if path.exists() else None for path in paths)
            found.append(replace(x, name=self.job, structure_path=structure, scores_path=scores))
        return replace(found[0], others=tuple(found[1:]))

    def read(self) -> Prediction:
        """A finished job, to the digits of its files."""
        rows, ranked = (read_record(self.done) or {})["rows"], []
        with tempfile.TemporaryDirectory() as spare:
            folder = self.out
            if (packed := self.out / f"{self.job}.result.zip").exists():
                shutil.unpack_archive(packed, folder := Path(spare))
            for row in rows:
                chains = read_structure(folder / _of_rank(row, "unrelaxed", "cif"))
                text = (folder / _of_rank(row, "scores", "json")).read_bytes()
                ranked.append(from_json(text, chains, tag=row["model"], recycles=row["recycles"]))
        return self.named(ranked, rows)


def ranked_name(job: str, kind: str, rank: int, tag: str, extension: str) -> str:
    return f"{job}_{kind}_rank_{rank:03d}_{tag}.{extension}"


def _of_rank(row: dict[str, Any], kind: str, extension: str) -> str:
    return ranked_name(row["job"], kind, row["rank"], row["model"], extension)
