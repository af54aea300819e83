"""What readers hand to `features`, and what writers take: chains and alignments, as plain arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Chain:
    """One protein chain with its atoms. A template laid on a query has '-' where it has no residue."""

    sequence: str
    positions: np.ndarray  # [n, 37, 3] float32, in Å; 0 where the mask is 0
    mask: np.ndarray  # [n, 37] float32
    id: str = "A"
    resolution: float | None = None  # None if the file does not say; 0 if the method has none (NMR, a prediction)
    plddt: np.ndarray | None = None  # [n] float32, from 0 to 100: of a prediction whose file has it


@dataclass(frozen=True, eq=False)
class Alignment:
    """A multiple sequence alignment. The first row is the query."""

    rows: np.ndarray  # [rows, n] uint8: indices into ARNDCQEGHILKMFPSTWYVX-
    deletions: np.ndarray  # [rows, n] int32: how many residues of that row were left out before each column
    species: tuple[str, ...] | None = None  # Of each row, for pairing; empty where its header names none
