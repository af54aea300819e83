"""Laying known structures on a query, as its templates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np

from foldspeed.data.folders import Kind, Remarks, find_files, is_folder
from foldspeed.data.matching import CA, lay
from foldspeed.data.pairwise import align, blosum62
from foldspeed.data.structure import read_structure
from foldspeed.data.text import AnyPath
from foldspeed.errors import InputError
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import encode

_GAP_OPEN, _GAP_EXTEND = -11.0, -1.0  # BLAST's, for BLOSUM62.
_RELATED = 45.0  # A score that unrelated proteins seldom reach.


@dataclass
class Templates:
    """The templates on the query's columns, best first; a line on each; and a line on each file that gave none."""

    chains: list[Chain] = field(default_factory=list)
    used: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)


def align_template(template: Chain, query: str) -> Chain:
    """The template on the query's columns, with '-' and no atoms where it has no residue."""
    return _aligned(template, query)[1]


def read_templates(paths: AnyPath | Sequence[AnyPath], query: str, limit: int | None = None) -> Templates:
    """The best chain of each file, from files and folders, and at most `limit` of them.

    A file that is named must be readable. One that is merely found in a folder is passed over if it is not.
    """
    found = Templates()
    candidates = []
    for path, chains in _structures([paths] if isinstance(paths, str | PathLike) else paths, found.passed_over):
        aligned = [_aligned(chain, query) for chain in chains]
        # A peptide cannot reach the usual score even against itself.
        enough = min(_RELATED, 2.0 * len(query))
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
        found.used.append(
            f"{path}: chain {chain.id} covers {resolved.sum()} of {len(query)} residues, {identity:.0%} identical."
        )
    return found


def _structures(paths: Sequence[AnyPath], passed_over: list[str]) -> Iterator[tuple[Path, list[Chain]]]:
    remarks, seen = Remarks(notes=passed_over), set()
    for given in map(Path, paths):
        files = find_files(given, [Kind.STRUCTURE], remarks, recursive=True) if is_folder(given) else [given]
        if not files:
            raise InputError(given, "The folder holds no PDB or mmCIF file to use as a template. Check the path.")
        for path in files:
            try:
                chains = read_structure(path)
            except InputError as problem:
                if path == given:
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
