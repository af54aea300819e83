"""What known structures add to the pair and to the MSA (Algorithm 2, lines 7 to 13)."""

import torch
from torch import Tensor

from foldspeed.config import Config, TemplateConfig
from foldspeed.features import Batch
from foldspeed.model.embedders import distance_bins, one_hot
from foldspeed.nn import Layer, Linear, PairStack
from foldspeed.nn.bands import by_bands, rewritten
from foldspeed.nn.dropout import seeds
from foldspeed.protein.groups import torsion_angles
from foldspeed.protein.residues import ALPHABET, ATOM_INDEX

BINS = (3.25, 50.75, 39)
_PAIR_FEATURES, _TORSION_FEATURES = 88, 57
BACKBONE = slice(ATOM_INDEX["N"], ATOM_INDEX["C"] + 1)
_PSI = 2


class TemplateEmbedder(Layer):
    def __init__(self, config: Config, own: TemplateConfig) -> None:
        super().__init__()
        self.heads, hidden = own.heads, own.heads * own.head_width
        self.features = Linear(_PAIR_FEATURES, own.pair.width, "relu")
        self.stack = PairStack(own, config.train.checkpoint_activations)
        self.query = Linear(config.pair.width, hidden, "glorot", bias=False)
        self.key = Linear(own.pair.width, hidden, "glorot", bias=False)
        self.value = Linear(own.pair.width, hidden, "glorot", bias=False)
        self.output = Linear(hidden, config.pair.width, "zero")
        self.torsions = Linear(_TORSION_FEATURES, config.msa.width, "relu")
        self.rows = Linear(config.msa.width, config.msa.width, "relu")

    def forward(
        self, batch: Batch, pair: Tensor, pair_mask: Tensor, seed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """-> the new pair [rows, n, c], rows for the MSA [t, residues, c], and their mask [t, n].

        With gradients off, it overwrites the pair.
        """
        present, (count, n, _) = batch["template_mask"] > 0, pair.shape

        def embedded(t: int, seed: Tensor | None) -> Tensor:
            def first(rows: slice) -> Tensor:
                return self.features(self._pair_features(batch, t, rows))

            return self.stack(by_bands(first, count, n * _PAIR_FEATURES, pair.device), pair_mask, seed, inplace=True)

        templates = [embedded(*each) for each in enumerate(seeds(seed, len(present), self.training, pair.device))]

        def updated(rows: slice) -> Tensor:
            return pair[rows] + self._attend(pair[rows], torch.stack([x[rows] for x in templates], -2), present)

        return rewritten(pair, updated, n * len(present) * self.key.out_features), *self._msa_rows(batch)

    def _pair_features(self, batch: Batch, t: int, rows: slice) -> Tensor:
        def own(x: Tensor) -> Tensor:
            return self.shards.split(x, 0)[rows]

        def pairs(mask: Tensor) -> Tensor:
            return (own(mask)[:, None] * mask)[..., None]

        beta = batch["template_pseudo_beta"][t]
        bins = distance_bins(own(beta), beta, *BINS)
        types = one_hot(batch["template_aatype"][t], len(ALPHABET), beta.dtype)
        has_frames = pairs(batch["template_all_atom_mask"][t][:, BACKBONE].prod(-1))
        unit_vectors = bins.new_zeros(*bins.shape[:2], 3)  # The monomer models were trained without the paper's.
        features = [
            bins,
            pairs(batch["template_pseudo_beta_mask"][t]),
            types.expand(len(bins), -1, -1),
            own(types)[:, None].expand(-1, len(types), -1),
            unit_vectors,
            has_frames,
        ]
        return torch.cat(features, -1).mul_(has_frames)

    def _attend(self, pair: Tensor, templates: Tensor, present: Tensor) -> Tensor:
        """Each pair of residues attends over its templates, [rows, n, t, c] (Algorithm 17)."""
        q = self.query(pair[..., None, :])
        q, k, v = (
            x.flatten(0, 1).unflatten(-1, (self.heads, -1)) for x in (q, self.key(templates), self.value(templates))
        )
        attended = self.ops.attention(q, k, v, mask=present)
        return self.output(attended.reshape(*pair.shape[:2], self.output.in_features)) * present.any()

    def _msa_rows(self, batch: Batch) -> tuple[Tensor, Tensor]:
        aatype = batch["template_aatype"]
        angles, renamed, mask = torsion_angles(
            aatype, batch["template_all_atom_positions"], batch["template_all_atom_mask"]
        )
        features = torch.cat(
            [one_hot(aatype, len(ALPHABET), mask.dtype), angles.flatten(-2), renamed.flatten(-2), mask], -1
        )
        return self.rows(self.torsions(self.shards.split(features, 1)).relu()), mask[..., _PSI]
