"""Bonds, angles and contacts that no real protein has (Supplementary Methods 1.9.11)."""

import torch
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.protein import tables as ideal
from foldspeed.protein.residues import ALPHABET, RESIDUE_ATOMS
from foldspeed.protein.scores import distances

_N, _CA, _C, _SG = (RESIDUE_ATOMS["CYS"].index(name) for name in ("N", "CA", "C", "SG"))
_FARTHEST_CLASH = 2.5  # Å. Two sulphur atoms clash at 2.1; the rest is room for the search's rounding.


def violations(atoms: Tensor, batch: Batch) -> dict[str, Tensor]:
    """atoms [n, 14, 3] -> the five parts of the loss."""
    exists, table = batch["atom14_atom_exists"], ideal.tables(atoms.device, atoms.dtype)
    apart = _length(atoms[:, :, None] - atoms[:, None], 1e-10)
    lower, upper = table.atom14_lower_bound[batch["aatype"]], table.atom14_upper_bound[batch["aatype"]]
    others = exists[:, :, None] * exists[:, None] * (lower > 0)
    within = (((lower - apart).relu() + (apart - upper).relu()) * others).sum()
    # A CPU gains by looking only at atoms that are near each other. A GPU would have to wait for their number.
    is_eager_cpu = atoms.is_cpu and not torch.compiler.is_compiling()
    clash = (_clashes_nearby if is_eager_cpu else _clashes_of_all)(atoms, table.atom14_radius[batch["aatype"]], batch)
    # AlphaFold charges each fault to both of its atoms.
    per_atom = 2 / (exists.sum() + 1e-6)
    return _peptide_bonds(atoms, batch) | {"clash": clash * per_atom, "within_residue": within * per_atom}


def _length(vectors: Tensor, eps: float) -> Tensor:
    return (vectors.square().sum(-1) + eps).sqrt()


def _peptide_bonds(atoms: Tensor, batch: Batch) -> dict[str, Tensor]:
    has_backbone = batch["atom14_atom_exists"][:, _CA]
    bonded = has_backbone[:-1] * has_backbone[1:] * (batch["residue_index"].diff() == 1)
    bonds = torch.stack([atoms[:-1, _CA], atoms[:-1, _C], atoms[1:, _N], atoms[1:, _CA]]).diff(dim=0)
    lengths = _length(bonds, 1e-6)
    directions = bonds / lengths[..., None]
    at_c, at_n = -(directions[:-1] * directions[1:]).sum(-1)

    def excess(error: Tensor, deviation: Tensor | float) -> Tensor:
        beyond = ((error.square() + 1e-6).sqrt() - ideal.DEVIATIONS_TOLERATED * deviation).relu()
        return beyond @ bonded / (bonded.sum() + 1e-6)

    proline = (batch["aatype"][1:] == ALPHABET.index("P")).to(atoms.dtype)
    length = ideal.C_N_LENGTH + proline * (ideal.C_N_LENGTH_PROLINE - ideal.C_N_LENGTH)
    deviation = ideal.C_N_DEVIATION + proline * (ideal.C_N_DEVIATION_PROLINE - ideal.C_N_DEVIATION)
    return {
        "bond_c_n": excess(lengths[1] - length, deviation),
        # AlphaFold holds this angle to the deviation of the bond's length, and its weights were trained so.
        "angle_ca_c_n": excess(at_c - ideal.COS_CA_C_N, ideal.C_N_DEVIATION),
        "angle_c_n_ca": excess(at_n - ideal.COS_C_N_CA, ideal.COS_C_N_CA_DEVIATION),
    }


def _can_clash(number: Tensor, slot: Tensor, other_number: Tensor, other_slot: Tensor) -> Tensor:
    """By the numbers of two atoms' residues, and their slots. It counts each pair one way round."""
    peptide = (number + 1 == other_number) & (slot == _C) & (other_slot == _N)
    # As in AlphaFold, this spares every atom in the slot where cysteine has its sulphur.
    disulphide = (slot == _SG) & (other_slot == _SG)
    return (number < other_number) & ~peptide & ~disulphide


def _clashes_nearby(atoms: Tensor, radii: Tensor, batch: Batch) -> Tensor:
    """The total overlap between atoms of different residues."""
    residue, slot = batch["atom14_atom_exists"].nonzero().unbind(-1)
    points, radii, number = atoms[residue, slot], radii[residue, slot], batch["residue_index"][residue]
    with torch.no_grad():
        centred = points - points.mean(0)
        i, j = (torch.cdist(centred, centred) < _FARTHEST_CLASH).nonzero().unbind(-1)
    counted = _can_clash(number[i], slot[i], number[j], slot[j])
    i, j = i[counted], j[counted]
    apart = _length(points.index_select(0, i) - points.index_select(0, j), 1e-10)
    return (radii[i] + radii[j] - ideal.OVERLAP_TOLERANCE - apart).relu().sum()


def _clashes_of_all(atoms: Tensor, radii: Tensor, batch: Batch) -> Tensor:
    """The same. Its gradient is worked out at once, so that autograd keeps nothing for each pair of atoms."""
    points, radii, exists = atoms.flatten(0, 1), radii.flatten(), batch["atom14_atom_exists"].flatten() > 0
    number = batch["residue_index"][:, None].expand(atoms.shape[:2]).flatten()
    slot = torch.arange(atoms.shape[1], device=atoms.device).repeat(len(atoms))
    with torch.no_grad():
        apart = (distances(points, points).square_() + 1e-10).sqrt_()
        counted = _can_clash(number[:, None], slot[:, None], number, slot) & exists[:, None] & exists
        overlap = (radii[:, None] + radii - ideal.OVERLAP_TOLERANCE - apart).relu_() * counted
        push = (overlap > 0) / apart
        push = push + push.T
        gradient = torch.stack([(push * (axis - axis[:, None])).sum(1) for axis in points.unbind(1)], 1)
    return overlap.sum() + ((points - points.detach()) * gradient).sum()
