"""The multimer's templates (Evans et al. 2021, Section 7.6). Each sees the pair, and only pairs within a chain."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foldspeed.config import Config, TemplateConfig
from foldspeed.features import Batch
from foldspeed.model.embedders import distance_bins, one_hot
from foldspeed.model.templates import BACKBONE, BINS
from foldspeed.nn import Layer, Linear, PairStack
from foldspeed.nn.bands import by_bands, rewritten
from foldspeed.nn.dropout import seeds
from foldspeed.protein.atoms import pseudo_beta, pseudo_beta_mask
from foldspeed.protein.frames import Frames
from foldspeed.protein.groups import torsion_angles
from foldspeed.protein.precision import full_precision
from foldspeed.protein.residues import ALPHABET

# Distances, their mask, the two residues, a direction and its mask. DeepMind's weights have a layer for each.
_WIDTHS = (BINS[2], 1, len(ALPHABET), len(ALPHABET), 1, 1, 1, 1)
_CHI = slice(3, None)


class ComplexTemplateEmbedder(Layer):
    def __init__(self, config: Config, own: TemplateConfig) -> None:
        super().__init__()
        self.has_dropout = own.pair.dropout > 0
        self.pair_norm = nn.LayerNorm(config.pair.width)
        self.features = nn.ModuleList(Linear(width, own.pair.width, "relu") for width in (*_WIDTHS, config.pair.width))
        self.stack = PairStack(own, config.train.checkpoint_activations, attention_first=False)
        self.output = Linear(own.pair.width, config.pair.width, "relu")
        self.torsions = Linear(len(ALPHABET) + 12, config.msa.width, "relu")
        self.rows = Linear(config.msa.width, config.msa.width, "relu")

    def forward(
        self, batch: Batch, pair: Tensor, pair_mask: Tensor, seed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `TemplateEmbedder`. An empty slot is embedded and averaged like the others."""
        slots, layers = len(batch["template_aatype"]), list(self.features.children())
        weight, bias = torch.cat([x.weight for x in layers], 1), torch.stack([x.bias for x in layers]).sum(0)  # type: ignore[misc]
        own_seeds = seeds(seed, slots, self.training, pair.device)

        def embedded(t: int) -> Tensor:
            def first(rows: slice) -> Tensor:
                known = self._pair_features(batch, t, rows)
                return F.linear(torch.cat([known, self.pair_norm(pair[rows].to(known.dtype))], -1), weight, bias)

            start = by_bands(first, len(pair), pair.shape[1] * weight.shape[1], pair.device)
            return self.stack(start, pair_mask, own_seeds[t], inplace=True)

        (t, count), *others = self._distinct(batch).items()
        mean = embedded(t) * (count / slots)
        for t, count in others:
            mean = mean.add_(embedded(t), alpha=count / slots)
        return rewritten(pair, lambda rows: pair[rows] + self.output(mean[rows].relu())), *self._msa_rows(batch)

    def _distinct(self, batch: Batch) -> Counter[int]:
        """Slots, with how many each stands for. Without dropout the empty ones are all alike."""
        may_not_look = self.has_dropout or not batch["template_aatype"].is_cpu  # A step must not wait for a GPU.
        if (self.training and may_not_look) or torch.compiler.is_compiling():
            return Counter(range(len(batch["template_aatype"])))
        filled = (batch["template_aatype"].any(1) | batch["template_all_atom_mask"].flatten(1).any(1)).tolist()
        return Counter(t if is_filled else filled.index(False) for t, is_filled in enumerate(filled))

    def _pair_features(self, batch: Batch, t: int, rows: slice) -> Tensor:
        aatype, atoms, known = (
            batch[f"template_{key}"][t] for key in ("aatype", "all_atom_positions", "all_atom_mask")
        )

        def own(x: Tensor) -> Tensor:
            return self.shards.split(x, 0)[rows]

        def pairs(mask: Tensor) -> Tensor:
            return (own(mask)[:, None] * mask * (own(batch["asym_id"])[:, None] == batch["asym_id"]))[..., None]

        beta, has_betas = pseudo_beta(aatype, atoms), pairs(pseudo_beta_mask(aatype, known))
        has_frames, (nitrogen, alpha, carbon) = pairs(known[:, BACKBONE].prod(-1)), own(atoms)[:, BACKBONE].unbind(1)
        with full_precision(atoms):
            axes = Frames.from_points(2 * alpha - carbon, alpha, nitrogen).rotation
            directions = F.normalize((atoms[:, 1] - alpha[:, None]) @ axes, dim=-1, eps=1e-6)
        types = one_hot(aatype, len(ALPHABET), beta.dtype)
        features = [
            distance_bins(own(beta), beta, *BINS) * has_betas,
            has_betas,
            types.expand(len(alpha), -1, -1),
            own(types)[:, None].expand(-1, len(types), -1),
            directions * has_frames,
            has_frames,
        ]
        return torch.cat(features, -1)

    def _msa_rows(self, batch: Batch) -> tuple[Tensor, Tensor]:
        aatype = batch["template_aatype"]
        angles, _, mask = torsion_angles(aatype, batch["template_all_atom_positions"], batch["template_all_atom_mask"])
        mask = mask[..., _CHI]
        sines, cosines = (angles[..., _CHI, :] * mask[..., None]).unbind(-1)
        features = torch.cat([one_hot(aatype, len(ALPHABET), mask.dtype), sines, cosines, mask], -1)
        return self.rows(self.torsions(self.shards.split(features, 1)).relu()), mask[..., 0]
