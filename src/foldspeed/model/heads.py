"""The heads (Supplementary Methods 1.9.6 to 1.9.10), and the confidence scores that follow from them."""

import torch
from torch import Tensor, nn

from foldspeed.config import Config
from foldspeed.nn import Layer, Linear
from foldspeed.protein.residues import ATOMS, MASK

PLDDT_BINS, PAIR_BINS = 50, 64
PAE_BIN_WIDTH = 0.5  # Å


class Heads(Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        single, hidden = config.structure.width, config.heads.plddt_width
        self.plddt = nn.Sequential(
            nn.LayerNorm(single),
            Linear(single, hidden, "relu"),
            nn.ReLU(),
            Linear(hidden, hidden, "relu"),
            nn.ReLU(),
            Linear(hidden, PLDDT_BINS, "zero"),
        )
        self.distogram = Linear(config.pair.width, PAIR_BINS, "zero")
        self.pae = Linear(config.pair.width, PAIR_BINS, "zero") if config.heads.pae else None
        self.masked_msa = Linear(config.msa.width, MASK + 1, "zero")
        self.resolved = Linear(single, len(ATOMS), "zero")

    def forward(
        self, msa: Tensor, pair: Tensor, single: Tensor, structure_single: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        """msa is this rank's columns, [residues, s, c]."""
        n, half = len(single), self.distogram(pair)
        out = {
            "plddt_logits": self.plddt(structure_single),
            "distogram_logits": half + self.shards.transpose(half, n),
            "masked_msa_logits": self.shards.gather(self.masked_msa(msa), 0, n).transpose(0, 1),
            "resolved_logits": self.resolved(single),
        }
        out["plddt"] = out["plddt_logits"].detach().softmax(-1) @ _centres(PLDDT_BINS, 100 / PLDDT_BINS, single)
        if self.pae is not None:
            out["pae_logits"] = self.pae(pair)
            if not self.training:
                out["pae"], out["ptm"] = self._aligned_scores(out["pae_logits"].detach().softmax(-1), mask)
        return out

    def _aligned_scores(self, probabilities: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The expected error of each pair, and the TM-score under the best residue's alignment."""
        errors, count = _centres(PAIR_BINS, PAE_BIN_WIDTH, probabilities), mask.sum()
        d0 = 1.24 * (count.clamp(min=19) - 15) ** (1 / 3) - 1.8
        per_residue = probabilities @ (1 / (1 + (errors / d0).square())) @ mask / (count + 1e-8)
        return probabilities @ errors, (self.shards.gather(per_residue, 0, len(mask)) * mask).max()


def _centres(bins: int, width: float, like: Tensor) -> Tensor:
    return (torch.arange(bins, dtype=like.dtype, device=like.device) + 0.5) * width
