import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

from foldspeed.protein.residues import ATOM_INDEX, RESIDUE_ATOMS

ASSETS = Path(__file__).parents[1] / "assets"


@pytest.fixture(scope="session")
def crystal():
    """aatype, positions and mask of a lactate dehydrogenase, which has all twenty residue types."""
    residues = {}
    with gzip.open(ASSETS / "packaged/structures/1a5z_A.pdb.gz", "rt") as lines:
        for line in lines:
            if line.startswith("ATOM") and (atom := line[12:16].strip()) in RESIDUE_ATOMS[line[17:20]]:
                atoms = residues.setdefault((line[22:27], line[17:20]), {})
                atoms.setdefault(ATOM_INDEX[atom], [float(line[i : i + 8]) for i in (30, 38, 46)])
    positions, mask = np.zeros((len(residues), 37, 3)), np.zeros((len(residues), 37))
    for i, atoms in enumerate(residues.values()):
        positions[i, list(atoms)], mask[i, list(atoms)] = list(atoms.values()), 1
    aatype = torch.tensor([list(RESIDUE_ATOMS).index(name) for _, name in residues])
    assert len(aatype.unique()) == 20
    return aatype, torch.from_numpy(positions), torch.from_numpy(mask)


@pytest.fixture(scope="session")
def predicted():
    """aatype and positions of a structure that DeepMind's code built."""
    with np.load(ASSETS / "oracle/cases/monomer_templates.npz") as case:
        return torch.from_numpy(case["feat/aatype"]).long(), torch.from_numpy(case["out/atom_positions"]).double()


@pytest.fixture
def randn():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, dtype=torch.float64, generator=generator)
