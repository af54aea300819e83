"""The heads (Supplementary Methods 1.9.6 to 1.9.10), and the confidence scores that follow from them."""

import torch
from torch import Tensor, nn

from foldspeed.config import Config
from foldspeed.nn import Layer, Linear
from foldspeed.nn.bands import by_bands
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

    def forward(self, msa: Tensor, pair: Tensor, single: Tensor, structure_single: Tensor) -> dict[str, Tensor]:
        """The logits. msa is this rank's columns, [residues, s, c]."""
        n, half = len(single), self.distogram(pair)
        return {
            "plddt_logits": self.plddt(structure_single),
            "distogram_logits": half + self.shards.transpose(half, n),
            "masked_msa_logits": self.shards.gather(self.masked_msa(msa), 0, n).transpose(0, 1),
            "resolved_logits": self.resolved(single),
        } | ({} if self.pae is None else {"pae_logits": self.pae(pair)})

    @torch.no_grad()
    def scores(self, pair: Tensor, structure_single: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """pLDDT; and out of training the expected error of each pair, and the TM-score of the best alignment."""
        plddt = self.plddt(structure_single).softmax(-1) @ _centres(PLDDT_BINS, 100 / PLDDT_BINS, mask)
        if (head := self.pae) is None or self.training:
            return {"plddt": plddt}
        errors, count = _centres(PAIR_BINS, PAE_BIN_WIDTH, mask), mask.sum()
        d0 = 1.24 * (count.clamp(min=19) - 15) ** (1 / 3) - 1.8
        both = torch.stack([errors, 1 / (1 + (errors / d0).square())], -1)

        def expected(rows: slice) -> Tensor:
            return head(pair[rows].to(mask.dtype)).softmax(-1) @ both

        pae, tm = by_bands(expected, len(pair), pair.shape[1:].numel(), pair.device).unbind(-1)
        per_residue = self.shards.gather(tm @ mask / (count + 1e-8), 0, len(mask))
        return {"plddt": plddt, "pae": pae.contiguous(), "ptm": (per_residue * mask).max()}


def _centres(bins: int, width: float, like: Tensor) -> Tensor:
    return (torch.arange(bins, dtype=like.dtype, device=like.device) + 0.5) * width
