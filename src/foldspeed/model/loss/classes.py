"""The losses of the heads, which all classify."""

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.model.embedders import squared_distances
from foldspeed.model.heads import PAIR_BINS, PLDDT_BINS
from foldspeed.model.loss.geometry import squared_errors, true_backbone
from foldspeed.protein.confidence import PAE_BIN_WIDTH
from foldspeed.protein.frames import Frames
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import lddt

TRUSTED = (0.1, 3.0)  # Å of resolution.
_CA = ATOM_INDEX["CA"]


def _cross_entropy(logits: Tensor, classes: Tensor, mask: Tensor) -> Tensor:
    errors = F.cross_entropy(logits.flatten(0, -2), classes.flatten(), reduction="none")
    return errors @ mask.flatten() / (mask.sum() + 1e-8)


def _bins(squared: Tensor, first_edge: float, last_edge: float) -> Tensor:
    edges = torch.linspace(first_edge, last_edge, PAIR_BINS - 1, dtype=squared.dtype, device=squared.device)
    return torch.bucketize(squared, edges.square())


def _trusted(batch: Batch) -> Tensor:
    """Confidence is learnt from structures at 3 Å or better, and from files that state no resolution (negative)."""
    resolution = batch["resolution"]
    return (resolution < 0) | ((resolution >= TRUSTED[0]) & (resolution <= TRUSTED[1]))


def distogram(out: dict[str, Tensor], batch: Batch) -> Tensor:
    beta, mask = batch["pseudo_beta"], batch["pseudo_beta_mask"]
    classes = _bins(squared_distances(beta, beta), 2.3125, 21.6875)
    return _cross_entropy(out["distogram_logits"], classes, mask[:, None] * mask)


def masked_msa(out: dict[str, Tensor], batch: Batch) -> Tensor:
    return _cross_entropy(out["masked_msa_logits"], batch["true_msa"][-1].long(), batch["bert_mask"][-1])


def plddt(out: dict[str, Tensor], batch: Batch) -> Tensor:
    mask = batch["all_atom_mask"][:, _CA]
    scores = lddt(out["atom_positions"][:, _CA], batch["all_atom_positions"][:, _CA], mask, per_residue=True)
    classes = (scores * PLDDT_BINS).long().clamp(0, PLDDT_BINS - 1)
    return _cross_entropy(out["plddt_logits"], classes, mask) * _trusted(batch)


def pae(out: dict[str, Tensor], batch: Batch) -> Tensor:
    frames, true = Frames.from_flat(out["backbone_frames"][-1].detach()), true_backbone(batch)
    # A residue's error against itself is 0, which is the upper edge of the first bin. Rounding must not lift it.
    squared = squared_errors(frames, frames.translation, true, true.translation).fill_diagonal_(0)
    classes, mask = _bins(squared, 0, (PAIR_BINS - 2) * PAE_BIN_WIDTH), batch["backbone_affine_mask"]
    return _cross_entropy(out["pae_logits"], classes, mask[:, None] * mask) * _trusted(batch)


def resolved(out: dict[str, Tensor], batch: Batch) -> Tensor:
    exists = batch["atom37_atom_exists"]
    errors = F.binary_cross_entropy_with_logits(out["resolved_logits"], batch["all_atom_mask"], exists, reduction="sum")
    return errors / (exists.sum() + 1e-8) * _trusted(batch)
