"""What follows from a chain with no random choice: the query's features, the templates' and the labels.

Names and conventions are those of AlphaFold (DeepMind, Apache-2.0).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foldspeed.features.batch import Batch
from foldspeed.protein.atoms import atom37_to_atom14, pseudo_beta, pseudo_beta_mask, take_mask, take_positions
from foldspeed.protein.frames import rotation_to_quaternion
from foldspeed.protein.groups import group_frames, torsion_angles
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOMS, UNKNOWN, encode
from foldspeed.protein.tables import tables

NO_RESOLUTION = -1.0
Window = slice | np.ndarray  # Or the numbers of the residues, in order.

# The first channel marks a break between domains, which a chain never has.
_TARGET_FEAT = np.eye(UNKNOWN + 1, UNKNOWN + 2, k=1, dtype=np.float32)


def query_features(query: np.ndarray, window: slice = slice(None)) -> Batch:
    """query [n]: residue types, without gaps. A window keeps the numbering of the whole chain."""
    aatype, table = torch.from_numpy(query[window].astype(np.int64)), tables()
    return {
        "aatype": aatype,
        "residue_index": torch.arange(*window.indices(len(query))),
        "seq_mask": torch.ones(len(aatype), dtype=torch.float32),
        "target_feat": torch.from_numpy(_TARGET_FEAT[query[window]]),
        "atom14_atom_exists": table.atom14_exists[aatype],
        "atom37_atom_exists": table.atom37_exists[aatype],
        "residx_atom14_to_atom37": table.atom14_to_atom37[aatype],
        "residx_atom37_to_atom14": table.atom37_to_atom14[aatype],
    }


def template_features(templates: Sequence[Chain], window: Window = slice(None)) -> Batch:
    """Templates that are already laid on the query. With none, there are no keys."""
    if not templates:
        return {}
    aatype, positions, mask = map(torch.stack, zip(*(_tensors(chain, window) for chain in templates), strict=True))
    return {
        "template_mask": mask.new_ones(len(templates)),
        "template_aatype": aatype,
        "template_all_atom_positions": positions,
        "template_all_atom_mask": mask,
        "template_pseudo_beta": pseudo_beta(aatype, positions),
        "template_pseudo_beta_mask": pseudo_beta_mask(aatype, mask),
    }


def side_by_side(templates: Sequence[Sequence[Chain]], lengths: Sequence[int], slots: int, filler: str) -> list[Chain]:
    """The templates of each chain of a complex, joined slot by slot. The multimer's `filler` for none is A."""
    blanks = [Chain(filler * n, np.zeros((n, len(ATOMS), 3)), np.zeros((n, len(ATOMS)))) for n in lengths]
    return [
        joined([own[slot] if slot < len(own) else blank for own, blank in zip(templates, blanks, strict=True)])
        for slot in range(slots)
    ]


def joined(chains: Sequence[Chain]) -> Chain:
    """All as one, with the first's resolution."""
    atoms = np.concatenate([x.positions for x in chains]), np.concatenate([x.mask for x in chains])
    return Chain("".join(x.sequence for x in chains), *atoms, resolution=chains[0].resolution)


def labels(truth: Chain, window: Window = slice(None), clamped: bool = True) -> Batch:
    """What the losses read. `clamped` says whether this example's backbone FAPE is."""
    aatype, positions, mask = _tensors(truth, window)
    return atom_labels(aatype, positions, mask) | {
        "resolution": mask.new_full((), NO_RESOLUTION if truth.resolution is None else truth.resolution),
        "use_clamped_fape": mask.new_full((), float(clamped)),
    }


def atom_labels(aatype: Tensor, positions: Tensor, mask: Tensor) -> Batch:
    """Those that follow from the true atoms [n, 37, 3], on their device."""
    frames, renamed_frames, frames_known = group_frames(aatype, positions, mask)
    quaternion = rotation_to_quaternion(frames.rotation[:, 0])
    sin_cos, _, torsions_known = torsion_angles(aatype, positions, mask)
    chi_mask = torsions_known[:, 3:].contiguous()

    table = tables(positions.device, positions.dtype)
    mask14 = atom37_to_atom14(aatype, mask)
    positions14 = atom37_to_atom14(aatype, positions) * mask14.unsqueeze(-1)
    swapped = table.atom14_swapped[aatype]
    return {
        "all_atom_positions": positions,
        "all_atom_mask": mask,
        "pseudo_beta": pseudo_beta(aatype, positions),
        "pseudo_beta_mask": pseudo_beta_mask(aatype, mask),
        "backbone_affine_tensor": torch.cat([quaternion, frames.translation[:, 0]], dim=-1),
        "backbone_affine_mask": frames_known[:, 0].clone(),
        "chi_angles": torch.atan2(*sin_cos[:, 3:].unbind(-1)) * chi_mask,
        "chi_mask": chi_mask,
        "atom14_gt_positions": positions14,
        "atom14_gt_exists": mask14,
        "atom14_alt_gt_positions": take_positions(positions14, swapped),
        "atom14_alt_gt_exists": take_mask(mask14, swapped),
        "atom14_atom_is_ambiguous": table.atom14_ambiguous[aatype],
        "rigidgroups_gt_frames": frames.flat(),
        "rigidgroups_alt_gt_frames": renamed_frames.flat(),
        "rigidgroups_gt_exists": frames_known,
    }


def _tensors(chain: Chain, window: Window) -> tuple[Tensor, Tensor, Tensor]:
    """aatype, positions and mask. They are copies, since the chain is used again at the next step."""
    return (
        torch.from_numpy(encode(chain.sequence)[window].astype(np.int64)),
        torch.from_numpy(chain.positions[window].astype(np.float32, order="C")),
        torch.from_numpy(chain.mask[window].astype(np.float32, order="C")),
    )
