"""One training example, as a note of where its parts are, and reading those when its turn comes."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from foldspeed.config import Config
from foldspeed.data.fasta import JobChain
from foldspeed.data.folders import Remarks
from foldspeed.data.library import Source, chains_of
from foldspeed.data.matching import lay, places_on, trace_of
from foldspeed.data.structure import read_structure
from foldspeed.data.templates import read_templates
from foldspeed.errors import InputError
from foldspeed.protein.records import Chain

if TYPE_CHECKING:
    from foldspeed.features import Batch, Evidence

_CACHED = 16  # Files of each kind.
_CHANGED = "The file has changed since the training set was read. Put it back, or start again."
_DRAWS = 102  # A stream of random numbers apart from the others of a seed.


class Offer(NamedTuple):
    """An alignment of one protein."""

    source: Source
    query: str
    depth: int
    digest: str
    proteins: int = 1  # In that file.


class Member(NamedTuple):
    """A chain of an example."""

    id: str
    sequence: str  # The alignment's query, on which the chain is laid.
    digest: str  # Of the chain as its file has it.
    alignment: Offer | None  # None is the sequence alone.
    templates: tuple[tuple[str, str, str], ...] = ()  # The file, the chain and its digest, best first.


class Example(NamedTuple):
    """A chain, or for the multimer the chains of one file."""

    name: str
    structure: str
    members: tuple[Member, ...]
    resolution: float | None = None
    least_plddt: float | None = None  # Of a prediction: residues below it count as unresolved.
    is_paired: bool = False  # Its alignments are those of one complex, with their paired rows.

    @property
    def residues(self) -> int:
        return sum(len(x.sequence) for x in self.members)

    @property
    def content(self) -> str:
        """Changes with what the files hold, but not with where they are."""
        digests: list[str] = []
        for x in self.members:
            digests += x.digest, x.alignment.digest if x.alignment else "", *map(itemgetter(2), x.templates)
        return " ".join(digests)

    def truth(self) -> list[Chain]:
        """The chains on their queries' columns. Do not change their arrays."""
        chains = _chains(self.structure, tuple((x.digest, x.sequence) for x in self.members))
        return chains if self.least_plddt is None else [confident(x, self.least_plddt) for x in chains]

    def evidence(self, sequence: str, templates: int = 0, rng: np.random.Generator | None = None) -> "Evidence":
        """Of one of its proteins, with the best templates; or given `rng`, some as AlphaFold's training draws them."""
        from foldspeed.features import Evidence, single_sequence

        member = next(x for x in self.members if x.sequence == sequence)
        hits = [(Path(path), chain) for path, chain, _ in member.templates]
        if rng is not None:
            hits = [hits[i] for i in rng.permutation(len(hits))[: rng.integers(len(hits) + 1)]]
        laid = read_templates((), sequence, templates, hits[:templates]).chains if hits else []
        own = _aligned(member.alignment) if member.alignment else JobChain(sequence)
        paired = own.paired if self.is_paired else None
        return Evidence(own.alignment or single_sequence(sequence), paired, own.with_species, laid)

    def batch(
        self, config: Config, seed: int, step: int = 0, index: int = 0, recycles: int | None = None, best: bool = False
    ) -> "Batch":
        """Its features and labels. With `best`, the templates are the best and not drawn, and nothing is mutated."""
        from foldspeed.features import complex_training_features, training_features
        from foldspeed.features.mutation import mutated

        rng = None if best else np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_DRAWS, step, index)))
        slots, truth = config.features.templates if config.templates else 0, self.truth()
        evidence: Callable[[str], Evidence] = functools.partial(self.evidence, templates=slots, rng=rng)
        if rng and config.features.mutation_rate:
            truth, evidence = mutated(truth, evidence, config.features.mutation_rate, rng)
        sizes, draw = replace(config.features, templates=slots), {"seed": seed, "step": step, "index": index}
        if config.multimer:
            return complex_training_features(truth, evidence, sizes, recycles=recycles, **draw)
        own = evidence(truth[0].sequence)
        return training_features(truth[0], own.alignment, sizes, templates=own.templates, recycles=recycles, **draw)


@functools.lru_cache(_CACHED)
def _chains(path: str, wanted: tuple[tuple[str, str], ...]) -> list[Chain]:
    by_digest, found = {chain_digest(x): x for x in read_structure(path)}, []
    for digest, query in wanted:
        if (
            not (chain := by_digest.get(digest))
            or (places := places_on(chain.sequence, trace_of(chain), query)) is None
        ):
            raise InputError(path, _CHANGED)
        found.append(replace(lay(chain, places, len(query)), sequence=query))
    return found


def confident(chain: Chain, least: float) -> Chain:
    """Without the atoms of a prediction's residues that have a lower pLDDT."""
    kept = np.ones(len(chain.sequence), bool) if chain.plddt is None else chain.plddt >= least
    return replace(chain, positions=chain.positions * kept[:, None, None], mask=chain.mask * kept[:, None])


@functools.lru_cache(_CACHED)
def _aligned(offer: Offer) -> JobChain:
    from foldspeed.features import unique_rows

    for chain in chains_of(offer.source, Remarks()):
        if chain.alignment and alignment_digest(chain) == offer.digest:
            return replace(chain, alignment=unique_rows(chain.alignment))
    raise InputError(offer.source[0], _CHANGED)


def chain_digest(chain: Chain) -> str:
    more = [] if chain.plddt is None else [chain.plddt]
    return _digest(f"{chain.id} {chain.sequence} {chain.resolution}", [chain.positions, chain.mask, *more])


def alignment_digest(chain: JobChain) -> str:
    parts = [x for x in (chain.alignment, chain.paired, chain.with_species) if x]
    return _digest(" ".join(str(x.rows.shape) for x in parts), [y for x in parts for y in (x.rows, x.deletions)])


def _digest(label: str, arrays: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256(label.encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
