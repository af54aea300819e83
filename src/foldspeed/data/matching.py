"""Deciding whether a chain and a query are the same protein, and saying where they are not."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from operator import eq

import numpy as np

from foldspeed.data.pairwise import FORBIDDEN, align, identity_scores
from foldspeed.data.similarity import Words
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX

CA = ATOM_INDEX["CA"]
BONDED = 4.3  # Å. The Cα atoms of neighbours are 3.8 Å apart, and further with a residue between them.
_GAP = -3.0  # So that scattered residues do not add up to a match.
_ENOUGH = 20  # A shorter stretch in common may be a tag or a linker.
_WORD = 6
_MOST_HOLDERS, _MOST_COMPARED = 1000, 10


class QueryIndex:
    """Queries by the short words in them, so that a sequence is compared with few."""

    def __init__(self, queries: Iterable[str]) -> None:
        self._words = Words(sorted(queries), _WORD)
        self._sizes = np.array([len(x) - _WORD + 1 for x in self._words.sequences])

    def similar(self, sequence: str, share: float = 0.0) -> list[str]:
        """A few queries that have over this share of the shorter one's words in common with it, the most first.

        Words that very many have, such as a tag's, count only among the first that have them.
        """
        own, found = len(self._words.of(sequence)), dict[str, None]()
        for numbers, counts in (self._words.sharing(sequence, _MOST_HOLDERS, x) for x in (False, True)):
            enough = counts > share * np.minimum(own, self._sizes[numbers])
            found |= dict.fromkeys(self._words.sequences[x] for x in numbers[enough][:_MOST_COMPARED])
        return list(found)


def trace_of(chain: Chain) -> str:
    """What matching needs of the atoms, as runs such as 3u40r1b: unresolved, resolved, or resolved before a break."""
    resolved = chain.mask[:, CA] > 0
    steps = np.linalg.norm(np.diff(chain.positions[:, CA], axis=0), axis=-1)
    kinds = resolved.astype(int) + np.append(resolved[:-1] & resolved[1:] & (steps > BONDED), False)
    starts = np.flatnonzero(np.diff(kinds, prepend=-1))
    return "".join(f"{n}{'urb'[x]}" for n, x in zip(np.diff(starts, append=len(kinds)), kinds[starts], strict=True))


def _kinds(trace: str) -> np.ndarray:
    return np.frombuffer("".join(kind * int(count) for count, kind in re.findall(r"(\d+)(\D)", trace)).encode(), "S1")


def resolved_in(trace: str) -> np.ndarray:
    return _kinds(trace) != b"u"


def breaks_in(trace: str) -> list[int]:
    """The residues, counted from 1, that are too far from the next."""
    return (np.flatnonzero(_kinds(trace) == b"b") + 1).tolist() if "b" in trace else []


def places_on(sequence: str, trace: str, query: str) -> np.ndarray | None:
    """Each residue's column of the query, or -1; or None if they are different proteins.

    Either may overhang the other at the ends. Within, the query may have more residues where the chain is broken, and
    may lack those that are unresolved. Any other difference is a mutation.
    """
    if sequence == query:
        return np.arange(len(query))
    resolved = resolved_in(trace)
    skip_chain, skip_query = np.where(resolved, FORBIDDEN, _GAP), np.where(_kinds(trace) == b"b", _GAP, FORBIDDEN)
    score, places = align(sequence, query, identity_scores(FORBIDDEN), skip_chain, skip_query)
    shorter, longer = sorted((len(sequence), len(query)))
    return None if score < max(shorter / 2, min(_ENOUGH, longer / 2)) or not resolved[places >= 0].any() else places


def lay_same_protein(chain: Chain, query: str) -> Chain | None:
    """The chain on the query's columns, or None if `places_on` finds them to be different proteins."""
    if chain.sequence == query:
        return chain
    places = places_on(chain.sequence, trace_of(chain), query)
    return None if places is None else replace(lay(chain, places, len(query)), sequence=query)


def lay(chain: Chain, places: np.ndarray, length: int) -> Chain:
    """Move each residue to its place among `length` columns, or drop it if that is -1. The other columns are gaps."""
    kept = places >= 0

    def moved(x: np.ndarray, empty: object = 0) -> np.ndarray:
        out = np.full((length, *x.shape[1:]), empty, x.dtype)
        out[places[kept]] = x[kept]
        return out

    sequence, plddt = "".join(moved(np.array(list(chain.sequence)), "-")), chain.plddt
    atoms = moved(chain.positions), moved(chain.mask)
    return Chain(sequence, *atoms, chain.id, chain.resolution, None if plddt is None else moved(plddt))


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
