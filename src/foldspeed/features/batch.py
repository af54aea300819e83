"""The keys of a batch and their axes. Names are those of AlphaFold (DeepMind, Apache-2.0)."""

import torch
from torch import Tensor

Batch = dict[str, Tensor]
"""One example. Floats are float32 and integers are int64."""

# The leading axes of each tensor: p passes, s clusters, e extra rows, t templates, k copies, n residues.
_AXES = {
    **dict.fromkeys(("msa_feat", "msa_mask", "true_msa", "bert_mask"), "psn"),
    **dict.fromkeys(("extra_msa", "extra_msa_mask", "extra_has_deletion", "extra_deletion_value"), "pen"),
    **dict.fromkeys(("aatype", "residue_index", "seq_mask", "target_feat"), "n"),
    **dict.fromkeys(("asym_id", "entity_id", "sym_id"), "n"),
    **dict.fromkeys(("atom14_atom_exists", "residx_atom14_to_atom37"), "n"),
    **dict.fromkeys(("atom37_atom_exists", "residx_atom37_to_atom14"), "n"),
    "template_mask": "t",
    **dict.fromkeys(("template_aatype", "template_all_atom_positions", "template_all_atom_mask"), "tn"),
    **dict.fromkeys(("template_pseudo_beta", "template_pseudo_beta_mask"), "tn"),
    # The labels.
    **dict.fromkeys(("resolution", "use_clamped_fape", "dropout_seed"), ""),
    **dict.fromkeys(("all_atom_positions", "all_atom_mask", "pseudo_beta", "pseudo_beta_mask"), "n"),
    **dict.fromkeys(("backbone_affine_tensor", "backbone_affine_mask", "chi_angles", "chi_mask"), "n"),
    **dict.fromkeys(("atom14_gt_positions", "atom14_gt_exists", "atom14_atom_is_ambiguous"), "n"),
    **dict.fromkeys(("atom14_alt_gt_positions", "atom14_alt_gt_exists"), "n"),
    **dict.fromkeys(("rigidgroups_gt_frames", "rigidgroups_alt_gt_frames", "rigidgroups_gt_exists"), "n"),
    **dict.fromkeys(("copy_positions", "copy_mask"), "kn"),
}
_NOUNS = {"n": "residues", "s": "clusters", "e": "extra rows", "t": "templates"}

PER_PASS = tuple(key for key, axes in _AXES.items() if axes.startswith("p"))
"""The keys whose first axis counts the passes through the network, which are one more than the recycles."""


def to_device(batch: Batch, device: torch.device | str) -> Batch:
    """The copy of a pinned batch does not hold up the host."""
    return {key: x.to(device, non_blocking=x.is_cpu and x.is_pinned()) for key, x in batch.items()}


def pad(
    batch: Batch,
    *,
    residues: int | None = None,
    clusters: int | None = None,
    extra_rows: int | None = None,
    templates: int | None = None,
) -> Batch:
    """Grow the given axes to fixed sizes with zeros, which the masks then leave out. `batch` is not changed."""
    if templates and "template_mask" not in batch:
        batch = batch | _no_templates(batch)
    sizes = {"n": residues, "s": clusters, "e": extra_rows, "t": templates}
    return {key: _pad_tensor(key, tensor, sizes) for key, tensor in batch.items()}


def _pad_tensor(key: str, tensor: Tensor, sizes: dict[str, int | None]) -> Tensor:
    if key not in _AXES:
        raise ValueError(f"Cannot pad {key!r}, whose axes are not known. Add it to the batch after padding.")
    shape = list(tensor.shape)
    for dim, axis in enumerate(_AXES[key]):
        if (size := sizes.get(axis)) is not None:
            if size < shape[dim]:
                raise ValueError(f"Cannot pad to {size} {_NOUNS[axis]}: the batch already has {shape[dim]}.")
            shape[dim] = size
    if shape == list(tensor.shape):
        return tensor
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _no_templates(batch: Batch) -> Batch:
    residues, floats = len(batch["aatype"]), batch["seq_mask"]
    return {
        "template_mask": floats.new_zeros(0),
        "template_aatype": batch["aatype"].new_zeros(0, residues),
        "template_all_atom_positions": floats.new_zeros(0, residues, 37, 3),
        "template_all_atom_mask": floats.new_zeros(0, residues, 37),
        "template_pseudo_beta": floats.new_zeros(0, residues, 3),
        "template_pseudo_beta_mask": floats.new_zeros(0, residues),
    }
