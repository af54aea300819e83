"""A training set: the chains of a folder, matched to its alignments by sequence."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from foldspeed.data.a3m import query_of, read_alignment
from foldspeed.data.examples import Example, alignment_digest, chain_digest
from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.matching import CA, QueryIndex, difference, lay_same_protein
from foldspeed.data.names import distinct_names
from foldspeed.data.structure import read_structure
from foldspeed.data.text import AnyPath
from foldspeed.errors import InputError
from foldspeed.protein.records import Alignment, Chain

_NEAREST = "The nearest is"
_SHARED_WORDS = 0.2  # Well below what the same protein has, even in many pieces.


@dataclass
class TrainingSet(Remarks):
    """The examples, in the order of their files' paths. `notes` tell what is left over."""

    examples: list[Example] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """Changes with the examples' content or order, but not with where the folder is."""
        return hashlib.sha256(" ".join(" ".join(example.digests) for example in self.examples).encode()).hexdigest()


class _Offer(NamedTuple):
    """All that matching keeps of an alignment, so that a large set fits in memory."""

    path: Path
    query: str
    depth: int
    digest: str


def read_training_set(folder: AnyPath, out: AnyPath | None = None) -> TrainingSet:
    """Read and match every file in a folder and those within it. It is an error if no chain has an alignment.

    If the run's own output folder `out` lies within, it is left out: predictions there are not the truth.
    """
    folder, found = Path(folder), TrainingSet()
    if not is_folder(folder):
        raise InputError(folder, "There is no such folder. Name a folder of structures and their A3M alignments.")
    files = find_files(folder, [Kind.STRUCTURE, Kind.A3M], found, recursive=True)
    if out is not None and folder.resolve() in (own := Path(out).resolve()).parents:
        files = [path for path in files if own not in path.resolve().parents]
    match(read_structures(files, found), read_alignments(files, found), found)
    if not found.examples:
        raise nothing_matches(folder, files, found)
    return found


def read_structures(files: Iterable[Path], remarks: Remarks) -> Iterator[tuple[Path, list[Chain]]]:
    for path in files:
        if kind_of(path) is Kind.STRUCTURE:
            try:
                yield path, read_structure(path)
            except InputError as problem:
                remarks.problems.append(problem)


def match(
    structures: Iterable[tuple[Path, list[Chain]]], alignments: Iterable[tuple[Path, Alignment]], found: TrainingSet
) -> None:
    """Add to `found` an example for each chain that has an alignment, and a note on all that is left over."""
    offers: dict[str, list[_Offer]] = defaultdict(list)
    for path, alignment in alignments:
        query = query_of(alignment)
        offers[query].append(_Offer(path, query, len(alignment.rows), alignment_digest(alignment)))
    index = QueryIndex(offers)
    examples = [
        example
        for path, chains in structures
        for chain in chains
        if (example := _example(path, chain, offers, index, found.notes))
    ]
    cache: dict[tuple[str, str], tuple[Chain, Alignment]] = {}
    for example, name in zip(examples, distinct_names([example.name for example in examples]), strict=True):
        found.examples.append(replace(example, name=name, cache=cache))
    unused = {offer.path for group in offers.values() for offer in group} - {each.alignment_path for each in examples}
    found.notes.extend(f"{path}: left over, as no chain takes this alignment." for path in sorted(unused))


def nothing_matches(folder: Path, files: Sequence[Path], found: Remarks) -> InputError:
    structures, alignments = (sum(kind_of(path) is kind for path in files) for kind in (Kind.STRUCTURE, Kind.A3M))
    reasons = [*map(str, found.problems), *(note for note in found.notes if _NEAREST in note)]
    return InputError(
        folder,
        f"There is nothing to train on: no chain matches an alignment (structure files: {structures}, A3M files: "
        f"{alignments}). Add, for each chain, an A3M file whose first row is its sequence."
        + "".join(f"\n  {reason}" for reason in reasons[:3]),
    )


def read_alignments(files: Iterable[Path], remarks: Remarks) -> Iterator[tuple[Path, Alignment]]:
    for path in files:
        if kind_of(path) is Kind.A3M:
            try:
                yield path, read_alignment(path)
            except InputError as problem:
                remarks.problems.append(problem)


def _example(
    path: Path, chain: Chain, offers: dict[str, list[_Offer]], index: QueryIndex, notes: list[str]
) -> Example | None:
    place = f"{path}, chain {chain.id}"
    if not chain.mask[:, CA].any():
        notes.append(f"{place}: left out, as it has no Cα atom.")
        return None
    similar = [chain.sequence] if chain.sequence in offers else index.similar(chain.sequence, _SHARED_WORDS)
    laid = {query: match for query in similar if (match := lay_same_protein(chain, query))}
    if not laid:
        note = f"{place}: left out, as no alignment has its sequence."
        if similar:
            note += f" {_NEAREST} {offers[similar[0]][0].path}: {difference(chain.sequence, similar[0])}."
        notes.append(note)
        return None

    matches = [offer for query in laid for offer in offers[query]]
    offer = max(matches, key=lambda offer: offer.depth)
    truth = laid[offer.query]
    if len(matches) > 1:
        notes.append(f"{place}: {len(matches)} alignments match, and the deepest is used, {offer.path}.")
    if offer.query != chain.sequence:
        kept, resolved = int(truth.mask[:, CA].sum()), int(chain.mask[:, CA].sum())
        notes.append(
            f"{place}: laid on the {len(offer.query)} columns of {offer.path}, with {kept} of its {resolved} resolved "
            "residues."
        )
    name = f"{stem_of(path)}:{chain.id}"
    return Example(name, offer.query, path, chain.id, offer.path, offer.depth, (chain_digest(truth), offer.digest))
