"""How near a predicted structure is to the true one. Points are [..., n, 3], in Å, and masks are [..., n]."""

import torch
from torch import Tensor

from foldspeed.protein.frames import Frames
from foldspeed.protein.precision import full_precision

_LDDT_RADIUS = 15.0
_LDDT_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)
_TM_HALVINGS, _TM_TURNS = 6, 20


@torch.no_grad()
def lddt(predicted: Tensor, true: Tensor, mask: Tensor, per_residue: bool = False) -> Tensor:
    """The share of distances under 15 Å that are kept, from 0 to 1 (Mariani et al. 2013) -> [...] or [..., n].

    As in AlphaFold, stereochemistry is not checked, and a point with no neighbour to score gets 1.
    """
    apart = distances(true, true)
    error = (distances(predicted, predicted) - apart).abs_()
    mask = mask.to(error.dtype)
    scored = (apart < _LDDT_RADIUS) * mask.unsqueeze(-1) * mask.unsqueeze(-2)
    scored.diagonal(dim1=-2, dim2=-1).zero_()
    passed = torch.zeros_like(error)
    for threshold in _LDDT_THRESHOLDS:
        passed += error < threshold
    axes = (-1,) if per_residue else (-2, -1)
    return ((passed * scored).sum(axes) / len(_LDDT_THRESHOLDS) + 1e-10) / (scored.sum(axes) + 1e-10)


def superpose(moving: Tensor, fixed: Tensor, mask: Tensor) -> Frames:
    """The rigid motion [...] that brings `moving` nearest to `fixed` (Kabsch 1976). It never reflects."""
    weights = _weights(mask, moving.dtype).unsqueeze(-1)
    moving_centre, fixed_centre = (weights * moving).sum(-2, keepdim=True), (weights * fixed).sum(-2, keepdim=True)
    with full_precision(moving):
        u, _, vh = torch.linalg.svd((weights * (fixed - fixed_centre)).mT @ (moving - moving_centre))
        # If the best fit is a reflection, the best rotation gives way along the axis of least covariance.
        handedness = torch.linalg.det(u @ vh).sign()[..., None, None]
        rotation = torch.cat([u[..., :2], u[..., 2:] * handedness], dim=-1) @ vh
        return Frames(rotation, (fixed_centre - moving_centre @ rotation.mT).squeeze(-2))


def rmsd(predicted: Tensor, true: Tensor, mask: Tensor) -> Tensor:
    """The root mean square deviation after superposition -> [...]. It is 0 if the mask is empty."""
    # The fit is a minimum, so it adds nothing to the gradient, and the SVD's own gradient can be infinite.
    motion = superpose(predicted.detach(), true.detach(), mask)
    offsets = motion.unsqueeze(-1).apply(predicted) - true
    return torch.linalg.vector_norm(offsets * _weights(mask, offsets.dtype).sqrt().unsqueeze(-1), dim=(-2, -1))


@torch.no_grad()
def tm_score(predicted: Tensor, true: Tensor, mask: Tensor) -> Tensor:
    """Of one structure's Cα atoms [n, 3], residue against residue, from 0 to 1 (Zhang and Skolnick 2004).

    It is the best over superpositions, which start from fragments and move to the residues that they fit.
    """
    predicted, true = predicted[mask > 0].double(), true[mask > 0].double()
    if not (n := len(true)):
        return true.new_zeros(())
    scale, places = max(0.5, 1.24 * max(n - 15, 0) ** (1 / 3) - 1.8), torch.arange(n, device=true.device)
    lengths = {max(n >> halvings, min(n, 4)) for halvings in range(_TM_HALVINGS)}
    spans = [(start, start + length) for length in lengths for start in range(0, n - length + 1, 1 + length // 8)]
    fitted = torch.stack([(places >= start) & (places < end) for start, end in spans])
    best, near = true.new_zeros(()), min(max(scale, 4.5), 8.0)
    for turn in range(_TM_TURNS):
        apart = (superpose(predicted, true, fitted).unsqueeze(-1).apply(predicted[None]) - true).norm(dim=-1)
        best = best.maximum((1 / (1 + (apart / scale).square())).mean(-1).max())
        cutoff = apart.kthvalue(min(n, 3), keepdim=True).values.clamp(min=near + (1 if turn else -1))
        following = apart <= cutoff
        if not (has_moved := (following != fitted).any(-1) | (turn == 0)).any():
            break
        fitted = following[has_moved].unique(dim=0)
    return best


@torch.no_grad()
def distances(rows: Tensor, columns: Tensor) -> Tensor:
    """From differences: the shortcut through a matrix product loses enough digits to move one across a threshold."""
    if rows.is_cpu:
        return torch.cdist(rows, columns, compute_mode="donot_use_mm_for_euclid_dist")
    # On a GPU that takes a block of threads for each distance.
    x, y, z = (rows[..., :, None, axis] - columns[..., None, :, axis] for axis in range(3))
    return x.square_().addcmul_(y, y).addcmul_(z, z).sqrt_()


def _weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    mask = mask.to(dtype)
    return mask / mask.sum(-1, keepdim=True).clamp(min=1e-10)
