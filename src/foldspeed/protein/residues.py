"""The names and numbering of residues and their atoms.

The orders are those of AlphaFold (DeepMind, Apache-2.0), since trained weights depend on them.
"""

from collections.abc import Sequence

import numpy as np

ALPHABET = "ARNDCQEGHILKMFPSTWYVX-"
UNKNOWN = 20
GAP = 21
MASK = 22  # Stands for a hidden residue in a masked MSA. It has no letter.

ATOMS = (
    *("N", "CA", "C", "CB", "O", "CG", "CG1", "CG2", "OG", "OG1", "SG", "CD", "CD1", "CD2", "ND1", "ND2", "OD1"),
    *("OD2", "SD", "CE", "CE1", "CE2", "CE3", "NE", "NE1", "NE2", "OE1", "OE2", "CH2", "NH1", "NH2", "OH", "CZ"),
    *("CZ2", "CZ3", "NZ", "OXT"),
)
ATOM_INDEX = {name: index for index, name in enumerate(ATOMS)}

_SIDE_CHAINS = {
    "ALA": "CB",
    "ARG": "CB CG CD NE CZ NH1 NH2",
    "ASN": "CB CG OD1 ND2",
    "ASP": "CB CG OD1 OD2",
    "CYS": "CB SG",
    "GLN": "CB CG CD OE1 NE2",
    "GLU": "CB CG CD OE1 OE2",
    "GLY": "",
    "HIS": "CB CG ND1 CD2 CE1 NE2",
    "ILE": "CB CG1 CG2 CD1",
    "LEU": "CB CG CD1 CD2",
    "LYS": "CB CG CD CE NZ",
    "MET": "CB CG SD CE",
    "PHE": "CB CG CD1 CD2 CE1 CE2 CZ",
    "PRO": "CB CG CD",
    "SER": "CB OG",
    "THR": "CB OG1 CG2",
    "TRP": "CB CG CD1 CD2 NE1 CE2 CE3 CZ2 CZ3 CH2",
    "TYR": "CB CG CD1 CD2 CE1 CE2 CZ OH",
    "VAL": "CB CG1 CG2",
}

# In the order of the dense, 14-slot layout. AlphaFold places no atom of an unknown residue.
RESIDUE_ATOMS: dict[str, tuple[str, ...]] = {
    **{name: ("N", "CA", "C", "O", *side_chain.split()) for name, side_chain in _SIDE_CHAINS.items()},
    "UNK": (),
}
THREE_LETTERS = dict(zip(ALPHABET[:GAP], RESIDUE_ATOMS, strict=True))

# As HHblits reads the ambiguous and the rare residues.
_STAND_INS = {"B": "D", "Z": "E", "U": "C", "J": "X", "O": "X"}
_INVALID = 255
_CODES = bytes(ALPHABET.find(_STAND_INS.get(chr(byte), chr(byte))) % (_INVALID + 1) for byte in range(256))
_LETTERS = np.frombuffer(ALPHABET.encode(), np.uint8)


def encode(sequence: str) -> np.ndarray:
    """Capital letters and '-' -> [n] uint8, indices into ALPHABET. Any other character is a ValueError."""
    codes = bytearray(sequence.encode("ascii", "replace").translate(_CODES))
    if (place := codes.find(_INVALID)) >= 0:
        raise ValueError(f"{sequence[place]!r} at position {place + 1} is not an amino acid.")
    return np.frombuffer(codes, np.uint8)


def decode(indices: np.ndarray | Sequence[int]) -> str:
    """Indices into ALPHABET -> letters."""
    return _LETTERS[np.asarray(indices, np.intp)].tobytes().decode()
