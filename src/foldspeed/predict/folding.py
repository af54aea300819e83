"""One chain through the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from foldspeed.features import prediction_features, to_device, unique_rows
from foldspeed.model import AlphaFold
from foldspeed.ops import autocast
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import decode


@dataclass(frozen=True, eq=False)
class Prediction:
    chain: Chain
    plddt: np.ndarray  # [n], from 0 to 100
    pae: np.ndarray | None  # [n, n], in Å. This and ptm need a pTM head.
    ptm: float | None
    name: str = ""  # This and the paths are set once it has been written.
    structure_path: Path | None = None
    scores_path: Path | None = None


def fold(
    model: AlphaFold,
    alignment: Alignment,
    templates: Sequence[Chain] = (),
    *,
    seed: int = 0,
    recycles: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Prediction:
    """Predict the alignment's query, on the model's device. The templates are already laid on its columns."""
    features = model.config.features
    batch = prediction_features(unique_rows(alignment), features, templates=templates, seed=seed, recycles=recycles)
    with torch.no_grad(), autocast(dtype, model.device):
        out = model(to_device(batch, model.device), logits=False)
        if "pae" in out:
            out["pae"] = model.shards.gather(out["pae"], 0, len(out["plddt"]))
        out = to_device(out, "cpu")
    return Prediction(
        Chain(
            decode(alignment.rows[0]),
            out["atom_positions"].numpy(),
            batch["atom37_atom_exists"].numpy(),
            resolution=0.0,
        ),
        out["plddt"].numpy(),
        out["pae"].numpy() if "pae" in out else None,
        out["ptm"].item() if "ptm" in out else None,
    )
