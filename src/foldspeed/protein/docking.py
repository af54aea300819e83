"""DockQ: how well a complex's interfaces are predicted (Basu and Wallner 2016; Mirabello and Wallner 2024)."""

import itertools

import torch
from torch import Tensor

from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import distances, rmsd, superpose

_CONTACT, _INTERFACE = 5.0, 10.0  # Å between any two heavy atoms.
_LIGAND_SCALE, _INTERFACE_SCALE = 8.5, 1.5  # Å
_BACKBONE = [ATOM_INDEX[name] for name in ("N", "CA", "C", "O")]


@torch.no_grad()
def dockq(predicted: Tensor, true: Tensor, mask: Tensor, chains: Tensor, predicted_mask: Tensor) -> float | None:
    """The mean over the pairs of chains that touch in the truth, from 0 to 1. None if there is no such pair.

    Atoms are [n, 37, 3], their masks [n, 37], and `chains` [n] numbers each residue's chain.
    """
    is_seen = mask.any(1)
    parts = [(is_seen & (chains == number)).nonzero()[:, 0] for number in chains[is_seen].unique()]
    scores = []
    for a, b in itertools.combinations(parts, 2):
        apart = _nearest_atoms(true, mask, a, b)
        if (contacts := apart < _CONTACT).any():
            kept = (_nearest_atoms(predicted, predicted_mask, a, b) < _CONTACT)[contacts].double().mean()
            interface = torch.cat([a[(apart < _INTERFACE).any(1)], b[(apart < _INTERFACE).any(0)]])
            receptor, ligand = (a, b) if len(a) > len(b) else (b, a)
            on_interface, on_receptor, (ours, theirs, known) = (
                [x[part][:, _BACKBONE].flatten(0, 1) for x in (predicted, true, mask * predicted_mask)]
                for part in (interface, receptor, ligand)
            )
            squared = (superpose(*on_receptor).apply(ours) - theirs).square().sum(-1) @ known / known.sum().clamp(min=1)
            of_interface = 1 / (1 + (rmsd(*on_interface) / _INTERFACE_SCALE) ** 2)
            scores.append(float(kept + of_interface + 1 / (1 + squared / _LIGAND_SCALE**2)) / 3)
    return sum(scores) / len(scores) if scores else None


def _nearest_atoms(atoms: Tensor, mask: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """[a, b]: the least distance between the atoms of two residues."""
    (rows, first), (columns, second) = ((mask[x].nonzero()[:, 0], atoms[x][mask[x] > 0]) for x in (a, b))
    cells, apart = (rows[:, None] * len(b) + columns).flatten(), distances(first, second).flatten()
    return apart.new_full((len(a) * len(b),), torch.inf).scatter_reduce_(0, cells, apart, "amin").view(len(a), len(b))
