"""The heads (Supplementary Methods 1.9.6 to 1.9.10), and the confidence scores that follow from them."""

import torch
from torch import Tensor, nn

from foldspeed.config import Config
from foldspeed.model.embedders import one_hot
from foldspeed.nn import Layer, Linear
from foldspeed.nn.bands import bands
from foldspeed.protein.confidence import PAE_BIN_WIDTH, interface_tm, predicted_tm
from foldspeed.protein.residues import ATOMS, MASK

PLDDT_BINS, PAIR_BINS = 50, 64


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
        self.masked_msa = Linear(config.msa.width, MASK + (not config.multimer), "zero")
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
    def scores(
        self, pair: Tensor, structure_single: Tensor, mask: Tensor, chains: Tensor | None = None
    ) -> dict[str, Tensor]:
        """pLDDT; and out of training the expected error of each pair, and the TM-scores. Chains count from 1."""
        plddt = self.plddt(structure_single).softmax(-1) @ _centres(PLDDT_BINS, 100 / PLDDT_BINS, mask)
        if (head := self.pae) is None or self.training:
            return {"plddt": plddt}
        members = (
            mask[:, None] if chains is None else one_hot(chains - 1, int(chains.max()), mask.dtype) * mask[:, None]
        )
        pae, counts = mask.new_empty(pair.shape[:2]), mask.new_empty(len(pair), members.shape[1], PAIR_BINS)
        for rows in bands(len(pair), pair.shape[1:].numel(), pair.device):
            chances = head(pair[rows].to(mask.dtype)).softmax(-1)
            pae[rows], counts[rows] = chances @ _centres(PAIR_BINS, PAE_BIN_WIDTH, mask), members.T @ chances
        counts = self.shards.gather(counts, 0, len(mask)) * mask[:, None, None]
        out = {"plddt": plddt, "pae": pae, "ptm": predicted_tm(counts.sum(1), mask.sum())}
        return out if chains is None else out | {"iptm": interface_tm(counts, members), "error_counts": counts}


def _centres(bins: int, width: float, like: Tensor) -> Tensor:
    return (torch.arange(bins, dtype=like.dtype, device=like.device) + 0.5) * width
