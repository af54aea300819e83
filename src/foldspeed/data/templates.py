"""Laying known structures on a query, as its templates."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from os import PathLike
from pathlib import Path

import numpy as np

from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, stem_of
from foldspeed.data.matching import CA, lay
from foldspeed.data.pairwise import align, blosum62
from foldspeed.data.structure import read_structure
from foldspeed.data.text import read_text
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import encode

_GAP_OPEN, _GAP_EXTEND = -11.0, -1.0  # BLAST's, for BLOSUM62.
_RELATED = 45.0  # A score that unrelated proteins seldom reach.
_OF_ITS_OWN = 0.6


@dataclass
class Templates:
    """The templates on the query's columns, best first; a line on each; and a line on each file that gave none."""

    chains: list[Chain] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)


def align_template(template: Chain, query: str) -> Chain:
    """The template on the query's columns, with '-' and no atoms where it has no residue."""
    return _aligned(template, query)[1]


def read_templates(
    paths: AnyPath | Sequence[AnyPath],
    query: str,
    limit: int | None = None,
    hits: Sequence[tuple[Path, str]] = (),
    until: str | None = None,
) -> Templates:
    """The best chain of each file, from files and folders, and at most `limit` of them.

    A file that is named must be readable. One that is merely found in a folder is passed over if it is not. `hits` are
    the files and chains that a search has found. Those released after the date `until` are passed over.
    """
    found = Templates()
    candidates = []
    # A peptide cannot reach the usual score even against itself.
    enough = min(_RELATED, _OF_ITS_OWN * max(float(blosum62()[encode(query), encode(query)].sum()), 1.0))
    own = _structures(paths, found.passed_over)
    for path, chains in itertools.chain(own, _of_hits(hits, until, found.passed_over)):
        aligned = [_aligned(chain, query) for chain in chains]
        related = [chain for score, chain in aligned if score >= enough and chain.mask[:, CA].any()]
        if related:
            candidates.append((path, max(related, key=lambda chain: _worth(chain, query))))
        else:
            found.passed_over.append(f"{path}: passed over, as no chain has resolved residues that resemble the query.")
    for path, chain in sorted(candidates, key=lambda candidate: -_worth(candidate[1], query)):
        if limit is not None and len(found.chains) >= limit:
            found.passed_over.append(f"{path}: passed over, as the model reads only the best {limit}.")
            continue
        resolved = chain.mask[:, CA] > 0
        identity = (encode(chain.sequence) == encode(query))[resolved].mean()
        found.chains.append(chain)
        found.names.append(f"{stem_of(path)}_{chain.id}")
        found.used.append(
            f"{path}: chain {chain.id} covers {resolved.sum()} of {len(query)} residues, {identity:.0%} identical."
        )
    return found


def _of_hits(
    hits: Sequence[tuple[Path, str]], until: str | None, passed_over: list[str]
) -> Iterator[tuple[Path, list[Chain]]]:
    for path, name in hits:
        try:
            if is_too_late(path, until):
                passed_over.append(f"{path}: passed over, as its date is {_released(path)}, and the limit is {until}.")
            else:
                chains = _read(path)
                yield path, [chain for chain in chains if chain.id == name] or chains
        except InputError as problem:
            passed_over.append(f"{problem} It was passed over.")


def is_too_late(path: Path, until: str | None) -> bool:
    return bool(until and until < datetime.now().isoformat() and _released(path) > until)


def _released(path: Path) -> str:
    """The first date in the history of its revisions. "unknown" sorts after all dates."""
    text = read_text(path)
    if history := re.search(r"_pdbx_audit_revision_history\.revision_date\s[^#]*", text):
        return min(re.findall(r"\d{4}-\d\d-\d\d", history[0]), default="unknown")
    with suppress(ValueError):
        dates = re.findall(r"^REVDAT +\d+ +(\d\d-\w{3}-\d\d)", text, re.MULTILINE)
        return min(datetime.strptime(date, "%d-%b-%y").date().isoformat() for date in dates)
    return "unknown"


def _read(path: Path) -> list[Chain]:
    """Every job of a batch looks at the same files."""
    with suppress(OSError):
        return _read_once(path, path.stat().st_mtime_ns, path.stat().st_size)
    return read_structure(path)


@functools.lru_cache(maxsize=256)
def _read_once(path: Path, *_: int) -> list[Chain]:
    return read_structure(path)


def template_files(
    paths: AnyPath | Sequence[AnyPath], remarks: Remarks, without: Path | None = None
) -> Iterator[tuple[Path, bool]]:
    """Each with whether it was named itself, and not merely found in a folder."""
    for given in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        if not is_folder(given):
            yield given, True
        elif files := find_files(given, [Kind.STRUCTURE], remarks, recursive=True, without=without):
            yield from ((Path(path), False) for path in files)
        else:
            raise InputError(given, "The folder holds no PDB or mmCIF file to use as a template. Check the path.")


def _structures(paths: AnyPath | Sequence[AnyPath], passed_over: list[str]) -> Iterator[tuple[Path, list[Chain]]]:
    remarks, seen = Remarks(notes=passed_over), set()
    for path, is_named in template_files(paths, remarks):
        try:
            chains = _read(path)
        except InputError as problem:
            if is_named:
                raise
            remarks.problems.append(problem)
            continue
        if path.resolve() in seen:
            passed_over.append(f"{path}: passed over, as it was given twice.")
        else:
            seen.add(path.resolve())
            yield path, chains
    passed_over.extend(f"{problem} It was passed over." for problem in remarks.problems)


def _aligned(template: Chain, query: str) -> tuple[float, Chain]:
    score, places = align(template.sequence, query, blosum62(), _GAP_OPEN, _GAP_OPEN, _GAP_EXTEND)
    return score, lay(template, places, len(query))


def _worth(template: Chain, query: str) -> float:
    """Similarity over the resolved residues, since the others tell the model nothing of the structure."""
    resolved = template.mask[:, CA] > 0
    return float(np.sum(blosum62()[encode(template.sequence)[resolved], encode(query)[resolved]]))
