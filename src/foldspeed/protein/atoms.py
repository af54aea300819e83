"""Picking atoms out of residues, and moving between the layouts of 37 and 14 atoms.

`aatype` is [..., n], and broadcasts against the leading axes of the atoms.
"""

import torch
from torch import Tensor

from foldspeed.protein.residues import ALPHABET, ATOM_INDEX
from foldspeed.protein.tables import tables

_GLYCINE = ALPHABET.index("G")
_CA, _CB = ATOM_INDEX["CA"], ATOM_INDEX["CB"]


def pseudo_beta(aatype: Tensor, positions37: Tensor) -> Tensor:
    """positions37 [..., n, 37, 3] -> [..., n, 3]: each residue's Cβ, or glycine's Cα."""
    return torch.where((aatype == _GLYCINE).unsqueeze(-1), positions37[..., _CA, :], positions37[..., _CB, :])


def pseudo_beta_mask(aatype: Tensor, mask37: Tensor) -> Tensor:
    """mask37 [..., n, 37] -> [..., n]: whether that atom is there."""
    return torch.where(aatype == _GLYCINE, mask37[..., _CA], mask37[..., _CB])


def take_positions(positions: Tensor, index: Tensor) -> Tensor:
    """positions [..., atoms, 3] and index [..., k] -> [..., k, 3]."""
    return positions.gather(-2, index.unsqueeze(-1).expand(*positions.shape[:-2], -1, positions.shape[-1]))


def take_mask(mask: Tensor, index: Tensor) -> Tensor:
    """mask [..., atoms] and index [..., k] -> [..., k]."""
    return mask.gather(-1, index.expand(*mask.shape[:-1], -1))


def atom14_to_atom37(aatype: Tensor, x: Tensor) -> Tensor:
    """Positions [..., n, 14, 3] or a float mask [..., n, 14] -> the same over 37 atoms, 0 for the absent ones."""
    table = tables(x.device, x.dtype)
    return _relayout(x, 14, table.atom37_to_atom14[aatype], table.atom37_exists[aatype])


def atom37_to_atom14(aatype: Tensor, x: Tensor) -> Tensor:
    """Positions [..., n, 37, 3] or a float mask [..., n, 37] -> the same over 14 slots, 0 in the empty ones."""
    table = tables(x.device, x.dtype)
    return _relayout(x, 37, table.atom14_to_atom37[aatype], table.atom14_exists[aatype])


def _relayout(x: Tensor, atoms: int, index: Tensor, exists: Tensor) -> Tensor:
    if x.shape[-1] == atoms:
        return take_mask(x, index) * exists
    if x.shape[-2:] != (atoms, 3):
        raise ValueError(f"Expected a shape that ends in [{atoms}] or [{atoms}, 3], but got {list(x.shape)}.")
    return take_positions(x, index) * exists.unsqueeze(-1)
