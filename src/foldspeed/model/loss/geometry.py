"""The losses on frames, atoms and torsions."""

import torch
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.protein.frames import Frames
from foldspeed.protein.scores import distances
from foldspeed.protein.tables import tables

_CLAMP = _UNIT = 10.0  # Å


def true_backbone(batch: Batch) -> Frames:
    return Frames.from_quaternion(*batch["backbone_affine_tensor"].split([4, 3], -1))


def squared_errors(frames: Frames, points: Tensor, true_frames: Frames, true_points: Tensor) -> Tensor:
    """How far each point [..., p, 3] is from the true one, as seen from each frame [..., f] -> [..., f, p].

    The difference is linear in (point, true point, 1), so one matrix product gives all of them.
    """
    ours, true = frames.rotation.mT, true_frames.rotation.mT.expand_as(frames.rotation)
    shift = (true * true_frames.translation[..., None, :] - ours * frames.translation[..., None, :]).sum(-1, True)
    both = torch.cat([points, true_points.expand_as(points), torch.ones_like(points[..., :1])], -1)
    differences = torch.cat([ours, -true, shift], -1).flatten(-3, -2) @ both.mT
    return differences.unflatten(-2, (ours.shape[-3], 3)).square().sum(-2)


def _fape(squared: Tensor, frame_mask: Tensor, point_mask: Tensor, clamp: Tensor | float) -> Tensor:
    """Algorithm 28, averaged over any leading axis."""
    errors = (squared + 1e-4).sqrt().clamp(max=clamp)
    return (errors @ point_mask @ frame_mask).mean() / (_UNIT * (frame_mask.sum() * point_mask.sum() + 1e-4))


def backbone_fape(out: dict[str, Tensor], batch: Batch) -> Tensor:
    """On the Cα atoms, after each layer of the structure module."""
    frames, true, mask = Frames.from_flat(out["backbone_frames"]), true_backbone(batch), batch["backbone_affine_mask"]
    clamp = torch.where(batch["use_clamped_fape"] > 0, _CLAMP, torch.inf).to(mask.dtype)
    return _fape(squared_errors(frames, frames.translation, true, true.translation), mask, mask, clamp)


def _present(mask: Tensor) -> Tensor | slice:
    """Half of all slots are empty. A CPU gains by leaving them out; an accelerator would have to wait for the count."""
    return mask.nonzero()[:, 0] if mask.is_cpu and not torch.compiler.is_compiling() else slice(None)


@torch.no_grad()
def _prefers_renaming(atoms: Tensor, batch: Batch) -> Tensor:
    """[n]: whether the prediction is nearer to the truth with its symmetric atoms' names swapped (Algorithm 26)."""
    known, ambiguous = batch["atom14_gt_exists"].flatten(), batch["atom14_atom_is_ambiguous"].flatten()
    swappable, fixed = known * ambiguous, known * (1 - ambiguous)
    rows, columns = _present(swappable), _present(fixed)
    ours, true, renamed = (
        distances(x.flatten(0, 1)[rows], x.flatten(0, 1)[columns])
        for x in (atoms, batch["atom14_gt_positions"], batch["atom14_alt_gt_positions"])
    )
    gain = torch.zeros_like(known)
    gain[rows] = ((ours - true).abs() - (ours - renamed).abs()) @ fixed[columns]
    return (gain * swappable).view(atoms.shape[:2]).sum(-1) > 0


def sidechain_fape(out: dict[str, Tensor], batch: Batch) -> Tensor:
    """On every atom, from every rigid group's frame."""
    rename = _prefers_renaming(out["atom14_positions"], batch)[:, None]
    true_frames = torch.where(rename[..., None], batch["rigidgroups_alt_gt_frames"], batch["rigidgroups_gt_frames"])
    true_atoms = torch.where(rename[..., None], batch["atom14_alt_gt_positions"], batch["atom14_gt_positions"])
    atom_mask = torch.where(rename, batch["atom14_alt_gt_exists"], batch["atom14_gt_exists"]).flatten()
    frame_mask = batch["rigidgroups_gt_exists"].flatten()

    groups, slots = _present(frame_mask), _present(atom_mask)
    frames, true = (Frames.from_flat(x.flatten(0, 1)[groups]) for x in (out["group_frames"], true_frames))
    atoms, true_atoms = (x.flatten(0, 1)[slots] for x in (out["atom14_positions"], true_atoms))
    return _fape(squared_errors(frames, atoms, true, true_atoms), frame_mask[groups], atom_mask[slots], _CLAMP)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / (mask.expand_as(values).sum() + 1e-10)


def chi(out: dict[str, Tensor], batch: Batch) -> Tensor:
    """Algorithm 27, on the side chains' angles. Where half a turn only swaps names, the nearer of the two counts."""
    angles, true = out["angles"][..., 3:, :], torch.stack([batch["chi_angles"].sin(), batch["chi_angles"].cos()], -1)
    turned = true * (1 - 2 * tables(true.device, true.dtype).chi_pi_periodic[batch["aatype"], :, None])
    return _mean(torch.minimum((angles - true).square().sum(-1), (angles - turned).square().sum(-1)), batch["chi_mask"])


def angle_norm(out: dict[str, Tensor], batch: Batch) -> Tensor:
    """Keeps the points that stand for angles away from the origin, where they have no direction."""
    return _mean(((out["raw_angles"].square().sum(-1) + 1e-6).sqrt() - 1).abs(), batch["seq_mask"][:, None])
