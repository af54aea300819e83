"""One alignment for a complex, from those of its proteins (Evans et al. 2021, Section 2.1)."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from foldspeed.features.alignments import take_rows, unique_rows
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import GAP

_MOST_ROWS = 2048  # Of one protein. Up to half are paired.
_MOST_OF_A_SPECIES = 600


def pair_by_species(alignments: Sequence[Alignment], order: Sequence[int], complete: bool = False) -> list[Alignment]:
    """Alignments of one depth, whose rows belong together. `order` has the protein of each chain.

    Within a species, the rows most like their queries are paired first. It must be in two chains, or in all.
    """
    alignments = [unique_rows(x) for x in alignments]
    by_species, found = [_ranked_by_species(x) for x in alignments], [(0,) * len(alignments)]
    for species in sorted(set().union(*by_species)):
        rows = [each.get(species, []) for each in by_species]
        chains = sum(bool(rows[protein]) for protein in order)
        if chains >= (len(order) if complete else 2) and max(map(len, rows)) <= _MOST_OF_A_SPECIES:
            depth = min(len(each) for each in rows if each)
            found += zip(*(each[:depth] or [-1] * depth for each in rows), strict=True)
    found.sort(key=lambda x: (sum(x[i] < 0 for i in order), abs(math.prod(x[i] for i in order))))
    return [
        Alignment(np.where(own[:, None] < 0, GAP, x.rows[own]).astype(np.uint8), x.deletions[own] * (own[:, None] >= 0))
        for x, own in zip(alignments, np.array(found).T, strict=True)
    ]


def _ranked_by_species(alignment: Alignment) -> dict[str, list[int]]:
    found = defaultdict(list)
    if alignment.species is not None:
        for row in np.argsort(-(alignment.rows == alignment.rows[0]).sum(1), kind="stable").tolist():
            found[alignment.species[row]].append(row)
    return {species: rows for species, rows in found.items() if species}


def merge(
    unpaired: Sequence[Alignment], paired: Sequence[Alignment] | None, order: Sequence[int], copies_apart: bool = False
) -> tuple[Alignment, np.ndarray]:
    """The paired rows, then each protein's own with gaps for the others. -> that, and where it is not such a gap.

    Copies of a protein share their rows, as the multimer expects. A monomer model needs `copies_apart`.
    """
    if paired is None or len(unpaired) == 1:
        paired = [take_rows(x, np.arange(1)) for x in unpaired]
    paired = [take_rows(x, np.arange(min(len(x.rows), _MOST_ROWS // 2))) for x in paired]
    own = [_not_among(x, y) for x, y in zip(unpaired, paired, strict=True)]
    blocks = [(protein, [i]) for i, protein in enumerate(order)]
    if not copies_apart:
        blocks = [(protein, [i for i, x in enumerate(order) if x == protein]) for protein in range(len(own))]

    edges = np.cumsum([0, *(own[protein].rows.shape[1] for protein in order)])
    shape = len(paired[0].rows) + sum(len(own[protein].rows) for protein, _ in blocks), edges[-1]
    rows, deletions, known = np.full(shape, GAP, np.uint8), np.zeros(shape, np.int32), np.zeros(shape, bool)

    def put(part: Alignment, top: int, chain: int) -> None:
        place = slice(top, top + len(part.rows)), slice(edges[chain], edges[chain + 1])
        rows[place], deletions[place], known[place] = part.rows, part.deletions, True

    for chain, protein in enumerate(order):
        put(paired[protein], 0, chain)
    top = len(paired[0].rows)
    for protein, chains in blocks:
        for chain in chains:
            put(own[protein], top, chain)
        top += len(own[protein].rows)
    return Alignment(rows, deletions), known


def _not_among(alignment: Alignment, paired: Alignment) -> Alignment:
    alignment, taken = unique_rows(alignment), {row.tobytes() for row in paired.rows}
    numbers = [number for number, row in enumerate(alignment.rows) if row.tobytes() not in taken]
    return take_rows(alignment, np.array(numbers[: _MOST_ROWS - (paired.rows != GAP).any(1).sum()], np.int64))
