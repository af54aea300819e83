"""Bonds, angles and contacts that no real protein has (Supplementary Methods 1.9.11)."""

import torch
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.protein import tables as ideal
from foldspeed.protein.residues import ALPHABET, RESIDUE_ATOMS
from foldspeed.protein.scores import distances

_N, _CA, _C, _SG = (RESIDUE_ATOMS["CYS"].index(name) for name in ("N", "CA", "C", "SG"))
_SLOTS = 14
_FARTHEST_CLASH = 2.5  # Å. Two sulphur atoms clash at 2.1; the rest is room for the search's rounding.


def violations(atoms: Tensor, batch: Batch, averaged: bool = False) -> dict[str, Tensor]:
    """atoms [n, 14, 3] -> the five parts of the loss.

    If `averaged`, as for the multimer, an atom pays the mean of its faults and not their sum. Chains that lie on each
    other would otherwise outweigh all else.
    """
    exists, table = batch["atom14_atom_exists"], ideal.tables(atoms.device, atoms.dtype)
    apart = _length(atoms[:, :, None] - atoms[:, None], 1e-10)
    lower, upper = table.atom14_lower_bound[batch["aatype"]], table.atom14_upper_bound[batch["aatype"]]
    others = exists[:, :, None] * exists[:, None] * (lower > 0)
    within = ((lower - apart).relu() + (apart - upper).relu()) * others
    faults = 2 * (within > 0).sum(-1).flatten() if averaged else None
    # A CPU gains by looking only at atoms that are near each other. A GPU would have to wait for their number.
    clashes = _clashes_nearby if atoms.is_cpu and not torch.compiler.is_compiling() else _clashes_of_all
    clash, shares = clashes(atoms, table.atom14_radius[batch["aatype"]], batch, faults)
    # AlphaFold charges each fault to both of its atoms.
    per_atom = 2 / (exists.sum() + 1e-6)
    parts = {"clash": clash * per_atom, "within_residue": within.sum(-1).flatten() @ shares * per_atom}
    return _peptide_bonds(atoms, batch) | parts


def _chains(batch: Batch) -> Tensor:
    return batch.get("asym_id", torch.zeros_like(batch["residue_index"]))


def _length(vectors: Tensor, eps: float) -> Tensor:
    return (vectors.square().sum(-1) + eps).sqrt()


def _peptide_bonds(atoms: Tensor, batch: Batch) -> dict[str, Tensor]:
    has_backbone = batch["atom14_atom_exists"][:, _CA]
    bonded = has_backbone[:-1] * has_backbone[1:] * (batch["residue_index"].diff() == 1) * (_chains(batch).diff() == 0)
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


def _can_clash(batch: Batch, first: Tensor, second: Tensor) -> Tensor:
    """By two atoms' places among the n × 14. It counts each pair one way round.

    As in AlphaFold, it spares the slot where cysteine has its sulphur, and residues of one number in different chains.
    """
    (number, chain, slot), (other_number, other_chain, other_slot) = (
        (batch["residue_index"][x // _SLOTS], _chains(batch)[x // _SLOTS], x % _SLOTS) for x in (first, second)
    )
    peptide = (number + 1 == other_number) & (chain == other_chain) & (slot == _C) & (other_slot == _N)
    return (number < other_number) & ~peptide & ~((slot == _SG) & (other_slot == _SG))


def _clashes_nearby(atoms: Tensor, radii: Tensor, batch: Batch, faults: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """-> the total overlap between atoms of different residues, and the share [n × 14] of a fault that each pays.

    That is all of it, unless `faults` counts those that each atom has within its residue.
    """
    points, radii, present = atoms.flatten(0, 1), radii.flatten(), batch["atom14_atom_exists"].flatten().nonzero()[:, 0]
    with torch.no_grad():
        centred = points[present] - points[present].mean(0)
        i, j = present[(torch.cdist(centred, centred) < _FARTHEST_CLASH).nonzero()].unbind(-1)
    counted = _can_clash(batch, i, j)
    i, j = i[counted], j[counted]
    apart = _length(points.index_select(0, i) - points.index_select(0, j), 1e-10)
    overlap, shares = (radii[i] + radii[j] - ideal.OVERLAP_TOLERANCE - apart).relu(), torch.ones_like(radii)
    if faults is not None:
        shares /= (faults + torch.cat([i[overlap > 0], j[overlap > 0]]).bincount(minlength=len(points))).clamp(min=1)
    return (overlap * (shares[i] + shares[j]) / 2).sum(), shares


def _clashes_of_all(atoms: Tensor, radii: Tensor, batch: Batch, faults: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The same. Its gradient is worked out at once, so that autograd keeps nothing for each pair of atoms."""
    points, radii, exists = atoms.flatten(0, 1), radii.flatten(), batch["atom14_atom_exists"].flatten() > 0
    places, shares = torch.arange(len(points), device=atoms.device), torch.ones_like(radii)
    with torch.no_grad():
        apart = (distances(points, points).square_() + 1e-10).sqrt_()
        counted = _can_clash(batch, places[:, None], places) & exists[:, None] & exists
        overlap = (radii[:, None] + radii - ideal.OVERLAP_TOLERANCE - apart).relu_() * counted
        clashing = overlap > 0
        push = clashing / apart
        if faults is not None:
            shares = shares / (faults + clashing.sum(0) + clashing.sum(1)).clamp(min=1)
            overlap, push = (x.mul_((shares[:, None] + shares) / 2) for x in (overlap, push))
        push = push + push.T
        gradient = torch.stack([(push * (axis - axis[:, None])).sum(1) for axis in points.unbind(1)], 1)
    return overlap.sum() + ((points - points.detach()) * gradient).sum(), shares
