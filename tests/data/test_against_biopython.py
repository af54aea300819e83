"""Real structures, read by us and by Biopython. FOLDSPEED_TEST_STRUCTURES names a further folder of them."""

import gzip
import io
import os
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from Bio.Data.PDBData import protein_letters_3to1
from Bio.Data.PDBData import protein_letters_3to1_extended as letters
from Bio.PDB import MMCIFParser, PDBParser
from Bio.PDB.MMCIF2Dict import MMCIF2Dict

from foldspeed.data import read_structure
from foldspeed.data.folders import Kind, kind_of
from tests.support.models import STRUCTURES

FOLDERS = [STRUCTURES, "/usr/share/doc/theseus/examples", os.environ.get("FOLDSPEED_TEST_STRUCTURES")]  # Debian's.
FILES = [path for x in FOLDERS if x for path in sorted(Path(x).rglob("*")) if kind_of(path) is Kind.STRUCTURE]
QUICK = [STRUCTURES / "1ABI_H.pdb.gz"]


def by_biopython(path):
    """-> by chain, its sequence; and the letter and the Cα of each resolved residue."""
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    listed, found = defaultdict(str), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = (MMCIFParser() if ".cif" in path.suffixes else PDBParser()).get_structure("", io.StringIO(text))[0]
    if ".cif" in path.suffixes:
        table = MMCIF2Dict(io.StringIO(text))
        for chain, name in zip(
            *(table.get(f"_pdbx_poly_seq_scheme.{x}", ()) for x in ("pdb_strand_id", "mon_id")), strict=True
        ):
            listed[chain] += letters.get(name, "")
    for line in (x for x in text.splitlines() if x.startswith("SEQRES")):
        listed[line[11]] += "".join(letters.get(name, "") for name in line[19:70].split())
    for chain in model:
        residues = [(letters.get(x.resname, "X"), x.child_dict.get("CA")) for x in chain if is_residue(x)]
        if residues:
            sequence = listed[chain.id] or "".join(letter for letter, _ in residues)
            found[chain.id.strip() or "A"] = sequence, [x for x in residues if x[1] is not None]
    return found


def is_residue(residue):
    """A usual amino acid in HETATM lines is a ligand."""
    is_usual = residue.resname in protein_letters_3to1
    return not residue.id[0].strip() if is_usual else all(x in residue for x in ("N", "CA", "C"))


@pytest.mark.parametrize(
    "path", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FILES], ids=lambda x: x.name
)
def test_sequences_and_resolved_residues(path):
    ours, theirs = read_structure(path), by_biopython(path)
    assert {x.id: x.sequence for x in ours} == {name: sequence for name, (sequence, _) in theirs.items()}
    for chain in ours:
        resolved, (_, residues) = np.flatnonzero(chain.mask[:, 1]), theirs[chain.id]
        assert "".join(chain.sequence[i] for i in resolved) == "".join(letter for letter, _ in residues)
        for point, (_, atom) in zip(chain.positions[resolved, 1], residues, strict=True):
            # We take one conformer for a whole residue, and Biopython the fullest for each atom.
            places = atom.disordered_get_list() if atom.is_disordered() == 2 else [atom]
            assert min(abs(x.coord - point).max() for x in places) < 1e-3
