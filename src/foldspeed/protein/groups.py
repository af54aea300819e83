"""A residue as eight rigid groups joined by seven torsions: measuring them from atoms, and building atoms from them.

The conventions are those of AlphaFold (DeepMind, Apache-2.0; Jumper et al. 2021, Supplementary Section 1.8).
The torsions are omega (of the bond to the residue before), phi, psi and chi 1 to 4.
"""

import torch
from torch import Tensor
from torch.nn import functional

from foldspeed.protein.atoms import take_mask, take_positions
from foldspeed.protein.frames import Frames, normalize
from foldspeed.protein.precision import full_precision
from foldspeed.protein.residues import UNKNOWN
from foldspeed.protein.tables import tables


def torsion_angles(aatype: Tensor, positions37: Tensor, mask37: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """aatype [..., n], positions37 [..., n, 37, 3] and mask37 [..., n, 37] -> sin and cos [..., n, 7, 2], the same
    with symmetric atoms renamed, and the mask [..., n, 7].

    Gaps count as unknown residues. A masked angle is finite but not zeroed, as trained template embedders expect.
    Missing atoms lie at the origin. If one is on the axis and another is not, there is no angle, as with the omega of a
    first residue: DeepMind's code then gives rounding noise, and this gives 0 for both sin and cos.
    """
    table, aatype = tables(positions37.device, positions37.dtype), aatype.clamp(max=UNKNOWN)
    positions = torch.cat([positions37, functional.pad(positions37[..., :-1, :3, :], (0, 0, 0, 0, 1, 0))], dim=-2)
    mask = torch.cat([mask37, functional.pad(mask37[..., :-1, :3], (0, 0, 1, 0))], dim=-1)
    index = table.torsion_atoms[aatype].flatten(-2)

    first, start, end, last = take_positions(positions, index).unflatten(-2, (7, 4)).unbind(-2)
    _, y, z = Frames.from_points(start, end, first).apply_inverse(last).unbind(-1)
    has_first, has_start, has_end, has_last = take_mask(mask, index).unflatten(-1, (7, 4)).unbind(-1)
    on_axis, off_axis = has_start * has_end, has_first * has_last
    factor = table.torsion_sign[aatype] * torch.maximum(on_axis, off_axis)
    sin_cos = normalize(torch.stack([z, y], dim=-1)) * factor.unsqueeze(-1)
    known = on_axis * off_axis * table.torsion_mask[aatype]
    return sin_cos, sin_cos * table.torsion_alt_sign[aatype].unsqueeze(-1), known


def group_frames(aatype: Tensor, positions37: Tensor, mask37: Tensor) -> tuple[Frames, Frames, Tensor]:
    """The same inputs, without gaps -> the groups' frames [..., n, 8], the same with symmetric atoms renamed, and
    the mask [..., n, 8]. Group 0 is the backbone frame.
    """
    table = tables(positions37.device, positions37.dtype)
    index = table.group_atoms[aatype].flatten(-2)
    axes, origin = Frames.from_points(*take_positions(positions37, index).unflatten(-2, (8, 3)).unbind(-2))
    rotation = axes * table.group_sign[aatype].unsqueeze(-2)
    renamed = rotation * table.group_alt_sign[aatype].unsqueeze(-2)
    known = take_mask(mask37, index).unflatten(-1, (8, 3)).amin(-1) * table.group_exists[aatype]
    return Frames(rotation, origin), Frames(renamed, origin), known


def build_atoms(aatype: Tensor, backbone: Frames, angles: Tensor) -> tuple[Frames, Tensor]:
    """Place every atom with ideal bond lengths and angles (Algorithm 24).

    aatype [..., n], backbone [..., n] in Å and angles [..., n, 7, 2] (sin and cos, of unit length) -> the groups'
    frames [..., n, 8], and positions [..., n, 14, 3] that are 0 for absent atoms.
    """
    table = tables(angles.device, angles.dtype)
    # With frames as matrices [rotation | translation], composing two takes a single product.
    local = table.group_fixed[aatype] + (table.group_turning[aatype] * angles[..., None, None]).sum(-3)
    on_backbone, *along_side_chain = local.split([4, 1, 1, 1], dim=-3)
    root = torch.cat([backbone.rotation, backbone.translation.unsqueeze(-1)], dim=-1).unsqueeze(-3)
    with full_precision(angles):
        placed = [root, root @ on_backbone]
        parent = placed[-1][..., 3:, :, :]
        for step in along_side_chain:
            parent = parent @ step
            placed.append(parent)
        groups = torch.cat(placed, dim=-3)
        positions = table.atom14_in_groups[aatype] @ groups.mT.flatten(-3, -2)
    return Frames(groups[..., :3], groups[..., 3]), positions
