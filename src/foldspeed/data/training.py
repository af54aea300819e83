"""A training set: the chains of a folder, matched to alignments by sequence."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foldspeed.config import LEAST_PLDDT
from foldspeed.data.examples import Example, Member, Offer
from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.index import AlignmentEntry, ChainEntry, Index, index_of
from foldspeed.data.library import ALIGNMENTS, Source, sources, sources_in, worth_of
from foldspeed.data.matching import QueryIndex, breaks_in, difference, places_on, resolved_in
from foldspeed.data.names import distinct_names
from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_NEAREST = "The nearest is"
_SHARED_WORDS = 0.2  # Well below what the same protein has, even in many pieces.

Structures = Sequence[tuple[str, Sequence[ChainEntry]]]
Search = Callable[[list[list[str]]], Iterable[Path]]
"""Is given, for each file, the sequences that lack an alignment, and gives the alignments that it has written."""


class Verdict(NamedTuple):
    """What becomes of a chain, and why."""

    structure: str
    id: str
    is_used: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.structure}, chain {self.id}: {'used' if self.is_used else 'left out'}, {self.reason}"


class _Choice(NamedTuple):
    """For all chains of one sequence and trace. Those that are left out have no query."""

    query: str
    offer: Offer | None
    reason: str
    is_plain: bool  # The reason needs no note.


@dataclass
class TrainingSet(Remarks):
    """The examples, in the order of their files' paths. `notes` tell what is left over."""

    examples: list[Example] = field(default_factory=list)
    chains: list[Verdict] = field(default_factory=list)
    structures: Structures = ()
    alignments: list[tuple[Source, list[AlignmentEntry]]] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """Changes with the examples' content or order, but not with where the folder is."""
        return hashlib.sha256(" ".join(example.content for example in self.examples).encode()).hexdigest()


def read_training_set(folder: AnyPath, out: AnyPath | None = None, *, multimer: bool = False) -> TrainingSet:
    """Read and match every file in a folder and those within it. It is an error if no chain has an alignment.

    If the run's own output folder `out` lies within, it is left out: predictions there are not the truth.
    """
    with index_of(Path(folder)) as index:
        return Matching(index, TrainingSet(), multimer).read(Path(folder), out)


@dataclass
class Matching:
    """Fills `found`. With `single_sequence` every chain goes alone; with `keeps_unaligned`, only if it must."""

    index: Index
    found: TrainingSet
    multimer: bool = False
    single_sequence: bool = False
    least_plddt: float = LEAST_PLDDT
    search: Search | None = None
    keeps_unaligned: bool = False

    def __post_init__(self) -> None:
        self._offers: dict[str, list[Offer]] = defaultdict(list)
        self._complexes: dict[frozenset[str], dict[str, Offer]] = {}
        self._near: dict[str, list[Any]] = {}
        self._choices: dict[tuple[str, str], _Choice] = {}

    def read(self, folder: Path, out: AnyPath | None = None, alignments: AnyPath | None = None) -> TrainingSet:
        if not is_folder(folder):
            raise InputError(folder, "There is no such folder. Name a folder of structures and their alignments.")
        kinds = [Kind.STRUCTURE, *ALIGNMENTS]
        self.take(folder, find_files(folder, kinds, self.found, recursive=True, without=out), alignments)
        if not self.found.examples:
            raise nothing_matches(folder, self.found)
        return self.found

    def take(self, folder: Path, files: Sequence[str], alignments: AnyPath | None = None) -> None:
        """Match these files of a folder, with the alignments among them and in `alignments`."""
        by_kind: dict[bool, list[str]] = {True: [], False: []}
        for path in files:
            by_kind[kind_of(path) is Kind.STRUCTURE].append(path)
        if self.single_sequence and by_kind[False]:
            self.found.notes.append(f"{folder}: its alignments are not used, as --msa-mode is single_sequence.")
        self._offer(own := [] if self.single_sequence else sources(by_kind[False]))
        if alignments is not None:
            place, real = Path(alignments).resolve(), folder.resolve()
            within = [Path(x[0]).relative_to(folder) for x in own] if place.is_relative_to(real) else []
            self.offer_all(place, {str(real / x) for x in within})
        self.match(list(self.index.structures(by_kind[True], self.found)))

    def offer_all(self, place: Path, but: Collection[str] = ()) -> None:
        self._offer([x for x in sources_in(place, self.found) if x[0] not in but])

    def _offer(self, given: Sequence[Source]) -> None:
        for source, entries in self.index.alignments(given, self.found):
            self.found.alignments.append((source, entries))
            offers = {x.query: Offer(source, x.query, x.depth, x.digest, len(entries)) for x in entries}
            for query, offer in offers.items():
                self._offers[query].append(offer)
            if len(offers) > 1:
                self._complexes.setdefault(frozenset(offers), offers)

    def match(self, structures: Structures) -> None:
        """Add an example for each chain or complex that has alignments, and a note on all that is left over."""
        found, examples = self.found, []
        found.structures = structures
        self._find_near(structures)
        if self.search:
            bare = [[x.sequence for x in chains if self._is_bare(x)] for _, chains in structures]
            self._offer([(str(x),) for x in self.search([list(dict.fromkeys(x)) for x in bare if x])])
        for path, chains in structures:
            if not chains:
                found.notes.append(f"{path}: left out, as it has no protein.")
            used = [(chain, member) for chain in chains if (member := self._member(path, chain))]
            if self.multimer and used:
                examples.append(self._example(path, used[0][0], [member for _, member in used]))
            else:
                examples += [self._example(path, chain, [member]) for chain, member in used]
        names = distinct_names([x.name for x in examples])
        found.examples += [
            x if x.name == name else x._replace(name=name) for x, name in zip(examples, names, strict=True)
        ]
        taken = {x.alignment.source for example in examples for x in example.members if x.alignment}
        spare = (x[0] for x, _ in found.alignments if x not in taken)
        found.notes += [f"{x}: left over, as no chain takes this alignment." for x in spare if not self.search]

    def _example(self, path: str, first: ChainEntry, members: list[Member]) -> Example:
        if together := len(members) > 1 and self._complexes.get(frozenset(x.sequence for x in members)):
            members = [x._replace(alignment=together[x.sequence]) for x in members]
        least = None if first.best_plddt is None else self.least_plddt
        name = f"{stem_of(path)}:{'+'.join([x.id for x in members])}"
        return Example(name, path, tuple(members), first.resolution, least, bool(together))

    def _fault(self, chain: ChainEntry) -> str:
        if not chain.resolved:
            return "as it has no Cα atom."
        if not chain.sequence.strip("X"):
            return "as none of its residues is known."
        if chain.best_plddt is not None and chain.best_plddt < self.least_plddt:
            return (
                f"as it is a prediction in which no residue has a pLDDT of {self.least_plddt:g} (dataset.least_plddt)."
            )
        return ""

    def _is_bare(self, chain: ChainEntry) -> bool:
        return not (self._fault(chain) or chain.sequence in self._offers or self._near[_key(chain)][0])

    def _find_near(self, structures: Structures) -> None:
        """For each chain that is no alignment's query: the queries that it can be laid on, and else the nearest."""
        chains = {_key(x): x for _, chains in structures for x in chains if x.sequence not in self._offers}

        def work() -> dict[str, list[Any]]:
            index = QueryIndex(self._offers if chains else ())
            return {key: _near(x, index.similar(x.sequence, _SHARED_WORDS)) for key, x in chains.items()}

        self._near = self.index.remembered("near", [*self._offers, "", *chains], work)

    def _member(self, path: str, chain: ChainEntry) -> Member | None:
        if not (reason := self._fault(chain)):
            if (key := (chain.sequence, chain.trace)) not in self._choices:
                self._choices[key] = self._choice(chain)
            query, offer, reason, is_plain = self._choices[key]
        else:
            query, offer, is_plain = "", None, False
        self.found.chains.append(verdict := Verdict(path, chain.id, bool(query), reason))
        if not is_plain:
            self.found.notes.append(str(verdict))
        return Member(chain.id, query, chain.digest, offer) if query else None

    def _choice(self, chain: ChainEntry) -> _Choice:
        is_a_query = chain.sequence in self._offers
        kept, nearest, how = ({chain.sequence: 0}, "", "") if is_a_query else self._near[_key(chain)]
        offers = [offer for query in kept for offer in self._offers[query]]
        if not (offers or self.single_sequence or self.keeps_unaligned):
            hint = f" {_NEAREST} {self._offers[nearest][0].source[0]}: {how}." if nearest else ""
            return _Choice("", None, f"as no alignment has its sequence.{hint}", False)
        offer = max(offers, key=lambda x: worth_of(x.proteins, x.depth), default=None)
        query, more = offer.query if offer else chain.sequence, ""
        if (own := sum(x.proteins == 1 for x in offers)) > 1:
            more += f" {own} alignments match, and that is the deepest."
        if query != chain.sequence:
            more += f" It is laid on the {len(query)} columns, "
            more += f"with {kept[query]} of {chain.resolved} resolved residues."
        elif places := breaks_in(chain.trace):
            more += f" It is broken after its residue {places[0]}, but is learnt as joined. If residues are missing "
            more += "there, give SEQRES lines, or an alignment of the whole sequence."
        reason = f"with {offer.source[0]}." if offer else "as a single sequence."
        return _Choice(query, offer, reason + more, not more)


def _key(chain: ChainEntry) -> str:
    return f"{chain.sequence} {chain.trace}"


def _near(chain: ChainEntry, queries: Sequence[str]) -> list[Any]:
    laid = {query: places_on(chain.sequence, chain.trace, query) for query in queries}
    kept = {query: int(resolved_in(chain.trace)[x >= 0].sum()) for query, x in laid.items() if x is not None}
    return [kept, "", ""] if kept or not queries else [kept, queries[0], difference(chain.sequence, queries[0])]


def nothing_matches(folder: Path, found: TrainingSet) -> InputError:
    left = sorted((x for x in found.chains if not x.is_used), key=lambda x: _NEAREST not in x.reason)
    return InputError(
        folder,
        f"There is nothing to train on: no chain matches an alignment (structures: {len(found.structures)}, "
        f"alignments: {len(found.alignments)}). Add for each chain an A3M file whose first row is its sequence, search "
        "with --database or --msa-mode mmseqs2_uniref_env, or go without with --msa-mode single_sequence."
        + "".join(f"\n  {reason}" for reason in [*found.problems[:3], *left[:3]][:3]),
    )
