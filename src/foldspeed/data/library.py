"""The alignments on offer to jobs that bring none, found by their query's sequence."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from foldspeed.data.a3m import a3m_chains, query_of, read_alignment, stacked
from foldspeed.data.fasta import JobChain
from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.matching import QueryIndex, difference
from foldspeed.errors import InputError

ALIGNMENTS = (Kind.A3M, Kind.STOCKHOLM)
_OF_OPENFOLD = re.compile(r"\w+_hits|hmm_output", re.IGNORECASE)


def is_of_openfold(path: Path | str) -> bool:
    """OpenFold keeps one protein's hits in each database as files of one folder."""
    return bool(_OF_OPENFOLD.fullmatch(stem_of(path))) and kind_of(path) in ALIGNMENTS


Source = tuple[str, ...]
"""A file; or a folder of OpenFold's, and then its files."""


def sources(files: Iterable[str]) -> list[Source]:
    """Each file by itself, but OpenFold's together under their folder."""
    found: dict[str, Source] = {}
    for path in files:
        if is_of_openfold(path):
            folder = os.path.dirname(path) or os.curdir  # noqa: PTH120
            found[folder] = *found.get(folder, [folder]), path
        else:
            found[path] = (path,)
    return list(found.values())


def sources_in(place: Path, remarks: Remarks) -> list[Source]:
    """The alignments in a folder and those within it, or that one file."""
    return sources(find_files(place, ALIGNMENTS, remarks, recursive=True)) if is_folder(place) else [(str(place),)]


def chains_of(source: Source, remarks: Remarks) -> list[JobChain]:
    place, *files = map(Path, source)
    if not files:
        return a3m_chains(place)
    remarks.notes += [f"{x}: skipped, as it holds hits for templates." for x in files if stem_of(x) == "hmm_output"]
    if not (found := {x: read_alignment(x) for x in files if stem_of(x) != "hmm_output"}):
        raise InputError(place, "The folder holds no alignment. Add one, such as uniref90_hits.sto.")
    (first, sequence), *others = ((path, query_of(x)) for path, x in found.items())
    for path, query in others:
        if query != sequence:
            raise InputError(
                path, f"Its query is not that of {first.name}: {difference(query, sequence)}. Move it away."
            )
    for_pairing = [x for path, x in found.items() if stem_of(path).lower() == "uniprot_hits"]
    merged = stacked([x for x in found.values() if x not in for_pairing] or for_pairing)
    return [JobChain(sequence, 1, merged, with_species=stacked(for_pairing) if for_pairing else None)]


def worth_of(proteins: int, depth: int) -> tuple[bool, int]:
    """A protein's own alignment comes before one that is cut from a complex, which has rows chosen for the partner."""
    return proteins == 1 < depth, depth


class Library:
    """Only the alignments of `wanted` sequences stay in memory."""

    def __init__(self, wanted: Collection[str], remarks: Remarks) -> None:
        self._wanted, self._remarks = wanted, remarks
        self._files: dict[str, list[Path]] = defaultdict(list)
        self._best: dict[str, tuple[tuple[bool, int], Path, JobChain]] = {}
        self._complexes: dict[frozenset[str], tuple[Path, dict[str, JobChain]]] = {}
        self._index: QueryIndex | None = None
        self._offered: set[Path] = set()
        self.used: dict[Path, set[frozenset[tuple[str, int]]]] = defaultdict(set)  # By jobs of what make-up.

    def read(self, place: Path) -> None:
        for source in sources_in(place, self._remarks):
            try:
                if (path := Path(source[0])).resolve() not in self._offered:
                    self.offer(path, chains_of(source, self._remarks))
            except InputError as problem:
                if str(problem) not in map(str, self._remarks.problems):  # It may be among the inputs too.
                    self._remarks.problems.append(problem)

    def offer(self, path: Path, chains: Sequence[JobChain]) -> None:
        self._offered.add(path.resolve())
        chains = [replace(chain, source=path) for chain in chains]
        for chain in chains:
            self._files[chain.sequence].append(path)
            worth, held = worth_of(len(chains), chain.depth), self._best.get(chain.sequence)
            if chain.sequence in self._wanted and (held is None or worth > held[0]):
                self._best[chain.sequence] = worth, path, chain
        if len(chains) > 1 and all(chain.sequence in self._wanted for chain in chains):
            self._complexes.setdefault(frozenset(x.sequence for x in chains), (path, {x.sequence: x for x in chains}))

    def complete(self, place: str, chains: Sequence[JobChain]) -> tuple[JobChain, ...]:
        """The chains, with what alignments they can be given. One of the same complex comes first, for its pairs."""
        if together := self._complexes.get(frozenset(x.sequence for x in chains if x.alignment is None)):
            self.used[together[0]].add(make_up(chains))
            return tuple(replace(together[1].get(x.sequence, x), copies=x.copies) for x in chains)
        found = []
        for chain in chains:
            if chain.alignment is None and chain.sequence in self._best:
                _, path, best = self._best[chain.sequence]
                if (count := len(self._files[chain.sequence])) > 1:
                    self._remarks.notes.append(f"{place}: {count} alignments match, and {path} is used.")
                self.used[path].add(make_up(chains))
                chain = replace(best, copies=chain.copies, paired=None)
            found.append(chain)
        return tuple(found)

    def nearest(self, sequence: str) -> str:
        """A sentence on the most similar query, or nothing if there are no alignments."""
        if not self._files:
            return ""
        self._index = self._index or QueryIndex(self._files)
        query = next(iter(self._index.similar(sequence) or self._files))
        return f" The nearest is {self._files[query][0]}: {difference(sequence, query)}."


def make_up(chains: Iterable[JobChain]) -> frozenset[tuple[str, int]]:
    return frozenset((chain.sequence, chain.copies) for chain in chains)
