"""The losses on frames, atoms and torsions."""

import torch
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.protein.frames import Frames
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import distances
from foldspeed.protein.tables import tables

_CLAMP = _UNIT = 10.0  # Å
_INTERFACE_CLAMP, _INTERFACE_UNIT = 30.0, 20.0
_CENTRES_SLACK = 4.0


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


def _backbone_errors(out: dict[str, Tensor], batch: Batch) -> Tensor:
    frames, true = Frames.from_flat(out["backbone_frames"]), true_backbone(batch)
    return squared_errors(frames, frames.translation, true, true.translation)


def _clamp(batch: Batch, limit: float) -> Tensor:
    return torch.where(batch["use_clamped_fape"] > 0, limit, torch.inf).to(batch["use_clamped_fape"].dtype)


def backbone_fape(out: dict[str, Tensor], batch: Batch) -> Tensor:
    """On the Cα atoms, after each layer of the structure module."""
    mask = batch["backbone_affine_mask"]
    return _fape(_backbone_errors(out, batch), mask, mask, _clamp(batch, _CLAMP))


def of_chains(out: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """The multimer's: the backbone's FAPE within chains and between them, and `chain_centres`."""
    errors, mask = (_backbone_errors(out, batch) + 1e-4).sqrt(), batch["backbone_affine_mask"]
    known, together = mask[:, None] * mask, batch["asym_id"][:, None] == batch["asym_id"]
    within = _mean(errors.clamp(max=_clamp(batch, _CLAMP)), known * together) / _UNIT
    between = _mean(errors.clamp(max=_clamp(batch, _INTERFACE_CLAMP)), known * ~together) / _INTERFACE_UNIT
    return {"backbone_fape": within, "interface_fape": between, "chain_centres": _centres(out, batch, together)}


def _centres(out: dict[str, Tensor], batch: Batch, together: Tensor) -> Tensor:
    """Pushes apart chains whose centres are much too near (Evans et al. 2021, Equation 1).

    Each residue stands for a share of its chain, so that the host need not wait for the number of chains.
    """
    mask = batch["all_atom_mask"][:, ATOM_INDEX["CA"]]
    shares = together * mask / (together * mask).sum(1, keepdim=True).clamp(min=1)
    centres = (shares @ x[:, ATOM_INDEX["CA"]] for x in (out["atom_positions"], batch["all_atom_positions"]))
    ours, true = (((x[:, None] - x).square().sum(-1) + 1e-10).sqrt() for x in centres)
    errors = ((ours - true + _CENTRES_SLACK) / _INTERFACE_UNIT).clamp(max=0).square()
    return _mean(errors, shares.diagonal()[:, None] * shares.diagonal())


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
