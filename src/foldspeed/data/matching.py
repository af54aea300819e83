"""Deciding whether a chain and a query are the same protein, and saying where they are not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from operator import eq

import numpy as np

from foldspeed.data.pairwise import FORBIDDEN, align, identity_scores
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX

CA = ATOM_INDEX["CA"]
BONDED = 4.3  # Å. The Cα atoms of neighbours are 3.8 Å apart, and further with a residue between them.
_GAP = -3.0  # So that scattered residues do not add up to a match.
_ENOUGH = 20  # A shorter stretch in common may be a tag or a linker.
_WORD = 6


class QueryIndex:
    """Queries by the short words in them, so that a sequence is compared with few."""

    def __init__(self, queries: Iterable[str]) -> None:
        self._queries = list(queries)
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, query in enumerate(self._queries):
            for word in _words(query):
                self._holders[word].append(number)

    def similar(self, sequence: str, share: float = 0.0) -> list[str]:
        """The queries that have over this share of the shorter one's words in common with it, the most first."""
        words = _words(sequence)
        counts = Counter(number for word in words for number in self._holders.get(word, ()))
        ranked = sorted((-count, self._queries[number]) for number, count in counts.items())
        return [query for count, query in ranked if -count > share * min(len(words), len(query) - _WORD + 1)]


def lay_same_protein(chain: Chain, query: str) -> Chain | None:
    """The chain on the query's columns, or None if they are different proteins.

    Either may overhang the other at the ends. Within, the query may have more residues where the chain is broken, and
    may lack those that are unresolved. Any other difference is a mutation.
    """
    if chain.sequence == query:
        return chain
    resolved = chain.mask[:, CA] > 0
    steps = np.linalg.norm(np.diff(chain.positions[:, CA], axis=0), axis=-1)
    broken = np.append(resolved[:-1] & resolved[1:] & (steps > BONDED), False)
    skip_chain, skip_query = np.where(resolved, FORBIDDEN, _GAP), np.where(broken, _GAP, FORBIDDEN)
    score, places = align(chain.sequence, query, identity_scores(FORBIDDEN), skip_chain, skip_query)
    shorter, longer = sorted((len(chain.sequence), len(query)))
    if score < max(shorter / 2, min(_ENOUGH, longer / 2)) or not resolved[places >= 0].any():
        return None
    return replace(lay(chain, places, len(query)), sequence=query)


def lay(chain: Chain, places: np.ndarray, length: int) -> Chain:
    """Move each residue to its place among `length` columns, or drop it if that is -1. The other columns are gaps."""
    kept = places >= 0
    letters = np.full(length, "-")
    positions = np.zeros((length, *chain.positions.shape[1:]), np.float32)
    mask = np.zeros((length, *chain.mask.shape[1:]), np.float32)
    letters[places[kept]] = np.array(list(chain.sequence))[kept]
    positions[places[kept]], mask[places[kept]] = chain.positions[kept], chain.mask[kept]
    return replace(chain, sequence="".join(letters), positions=positions, mask=mask)


def difference(sequence: str, query: str) -> str:
    """A phrase that shows where a sequence first departs from an alignment's query."""
    i = j = 0
    if len(sequence) != len(query) and sequence[:_WORD] != query[:_WORD]:
        # A tag on one of them must not hide a mutation further on.
        _, places = align(sequence, query, identity_scores(-1.0), _GAP, _GAP, extend=-0.1)
        start = int(np.argmax(places >= 0))
        rest, other = sequence[start:], query[places[start] :]
        if _WORD <= _common(rest, other) < min(len(rest), len(other)):
            i, j = start, int(places[start])
    same = _common(sequence[i:], query[j:])
    return (
        f"at residue {i + same + 1} of {len(sequence)} the sequence has {_around(sequence, i + same)}, "
        f"where the alignment's query of {len(query)} has {_around(query, j + same)}"
    )


def _common(first: str, second: str) -> int:
    """The length of the start that two sequences share."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _around(sequence: str, place: int) -> str:
    return f"{sequence[max(0, place - 5) : place]}[{sequence[place : place + 1] or 'end'}]{sequence[place + 1 :][:5]}"


def _words(sequence: str) -> set[str]:
    return {sequence[start : start + _WORD] for start in range(len(sequence) - _WORD + 1)}
