"""AlphaFold's loss (Supplementary Methods 1.9), and the multimer's (Evans et al. 2021, Section 2)."""

from dataclasses import asdict

import torch
from torch import Tensor, nn

from foldspeed.config import Config
from foldspeed.features import Batch
from foldspeed.model.loss import classes, geometry
from foldspeed.model.loss.copies import with_nearest_copies
from foldspeed.model.loss.violations import violations
from foldspeed.protein.precision import full_precision


class AlphaFoldLoss(nn.Module):
    """`loss(model(batch), batch)` -> the weighted total, and each term unweighted and detached.

    The total has no factor for the chain's length. A head whose weight is 0 still gets a gradient, of zero. For the
    multimer, each predicted chain is held against the true copy of its protein that is nearest.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weights, self.multimer = asdict(config.loss), config.multimer

    def forward(self, out: dict[str, Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if "all_atom_positions" not in batch:
            raise ValueError("The batch has no true structure. Make it with `load_example` or `training_features`.")
        dtype = out["atom_positions"].dtype
        batch = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
        with full_precision(out["atom_positions"]):
            batch = with_nearest_copies(out["atom_positions"], batch)
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.weights["violation"] > 0):
                violation = torch.stack(list(violations(out["atom14_positions"], batch, self.multimer).values())).sum()
            terms = (
                geometry.of_chains(out, batch)
                if self.multimer
                else {"backbone_fape": geometry.backbone_fape(out, batch)}
            )
            terms |= {
                "sidechain_fape": geometry.sidechain_fape(out, batch),
                "chi": geometry.chi(out, batch),
                "angle_norm": geometry.angle_norm(out, batch),
                "violation": violation,
                "distogram": classes.distogram(out, batch),
                "masked_msa": classes.masked_msa(out, batch),
                "plddt": classes.plddt(out, batch),
                "resolved": classes.resolved(out, batch),
            }
            if "pae_logits" in out:
                terms["pae"] = classes.pae(out, batch)
            total = torch.stack([self.weights[name] * term for name, term in terms.items()]).sum()
        return total, {name: term.detach() for name, term in terms.items()}
