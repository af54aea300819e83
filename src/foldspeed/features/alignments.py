"""Making and thinning alignments."""

import numpy as np

from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import encode


def single_sequence(sequence: str) -> Alignment:
    """The alignment that holds the query alone."""
    rows = encode(sequence)[None]
    return Alignment(rows, np.zeros(rows.shape, np.int32))


def unique_rows(alignment: Alignment) -> Alignment:
    """Keep the first of equal rows. As in AlphaFold, rows that differ only in their deletions are equal."""
    first: dict[bytes, int] = {}
    for number, row in enumerate(alignment.rows):
        first.setdefault(row.tobytes(), number)
    return take_rows(alignment, np.fromiter(first.values(), np.int64))


def take_rows(alignment: Alignment, numbers: np.ndarray) -> Alignment:
    """Those rows, in that order."""
    species = alignment.species and tuple(alignment.species[number] for number in numbers)
    return Alignment(alignment.rows[numbers], alignment.deletions[numbers], species)
