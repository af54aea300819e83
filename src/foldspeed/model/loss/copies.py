"""The truth of a complex, with its identical chains in the order that suits a prediction."""

import torch
from torch import Tensor

from foldspeed.features import Batch
from foldspeed.features.chains import atom_labels
from foldspeed.protein.copies import choose_copies
from foldspeed.protein.residues import ATOM_INDEX

_CA = ATOM_INDEX["CA"]


def with_nearest_copies(atoms: Tensor, batch: Batch) -> Batch:
    """atoms [n, 37, 3] -> the batch with other labels. One in which no protein has copies is given back as it is."""
    if "copy_positions" not in batch:
        return batch
    positions, mask = batch["copy_positions"], batch["copy_mask"]
    chosen = choose_copies(atoms[:, _CA], positions[:, :, _CA], mask[:, :, _CA], batch["asym_id"], batch["entity_id"])
    residues = torch.arange(len(chosen), device=chosen.device)
    return batch | atom_labels(batch["aatype"], positions[chosen, residues], mask[chosen, residues])
