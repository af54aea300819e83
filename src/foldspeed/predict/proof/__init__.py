"""Folding a protein whose structure is known, to show that a file of weights is whole and is read rightly.

It is yeast cytochrome c, from entry 1CIH of the Protein Data Bank (public domain), with
sequences from UniProt (CC BY 4.0).
"""

from pathlib import Path

import torch

from foldspeed.data import read_alignment, read_structure
from foldspeed.files import AnyPath
from foldspeed.inject import accelerate
from foldspeed.model import AlphaFold
from foldspeed.ops import device_for, dtype_for
from foldspeed.predict.folding import Query, fold
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import lddt

LEAST_LDDT = 0.8
_HERE, _CA = Path(__file__).parent, ATOM_INDEX["CA"]


def lddt_of_weights(weights: AnyPath, backend: str = "auto", device: str = "auto", precision: str = "auto") -> float:
    """lDDT-Cα against the experiment."""
    place, (truth,) = device_for(device, backend), read_structure(_HERE / "d1cih__.pdb.gz")
    dtype, model = dtype_for(precision, backend, place), accelerate(AlphaFold.from_file(weights).to(place), backend)
    found = fold(model, Query([read_alignment(_HERE / "d1cih__.a3m")]), dtype=dtype)
    ours, true, mask = (torch.from_numpy(x[:, _CA]) for x in (found.chain.positions, truth.positions, truth.mask))
    return float(lddt(ours, true, mask))
