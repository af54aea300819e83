"""From features, and from the pass before, to the Evoformer's inputs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foldspeed.config import Config
from foldspeed.features import Batch
from foldspeed.nn import EvoformerStack, Layer, Linear
from foldspeed.nn.bands import by_bands, rewritten
from foldspeed.protein.residues import MASK

_TARGET_FEATURES, _MSA_FEATURES = 22, 49
_MAX_OFFSET, _MAX_COPIES_APART = 32, 2
_RECYCLED_BINS = (3.25, 20.75, 15)


def one_hot(index: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    """Unlike torch's, it makes no int64 tensor of the full size."""
    return (index[..., None] == torch.arange(classes, device=index.device)).to(dtype)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    # From differences: the shortcut through a matrix product can move a distance into the next bin.
    return (rows[:, None] - columns).square().sum(-1)


def distance_bins(rows: Tensor, columns: Tensor, first: float, last: float, count: int) -> Tensor:
    """Points [rows, 3] and [n, 3] -> one-hot [rows, n, count], with no bin for distances under `first`."""
    lower = torch.linspace(first, last, count, dtype=rows.dtype, device=rows.device).square()
    return one_hot(torch.bucketize(squared_distances(rows, columns), lower) - 1, count, rows.dtype)


class InputEmbedder(Layer):
    """The first MSA and pair (Algorithms 3 and 4)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.multimer, target = config.multimer, _TARGET_FEATURES - config.multimer
        self.target, self.msa = Linear(target, config.msa.width), Linear(_MSA_FEATURES, config.msa.width)
        self.left, self.right = Linear(target, config.pair.width), Linear(target, config.pair.width)
        self.offsets = Linear(2 * _MAX_OFFSET + 1 + config.multimer * (2 * _MAX_COPIES_APART + 4), config.pair.width)

    def _relations(self, batch: Batch, rows: slice) -> Tensor:
        """How far apart in the chain; and in a complex, whether of one chain, of one protein, and which copies."""

        def apart(key: str) -> Tensor:
            return self.shards.split(batch[key], 0)[rows, None] - batch[key]

        def binned(offsets: Tensor, most: int, applies: Tensor | None) -> Tensor:
            index = offsets.clamp(-most, most) + most
            index = index if applies is None else index.where(applies, 2 * most + 1)
            return one_hot(index, 2 * most + 1 + self.multimer, batch["target_feat"].dtype)

        if not self.multimer:
            return binned(apart("residue_index"), _MAX_OFFSET, None)
        along, are_copies = binned(apart("residue_index"), _MAX_OFFSET, apart("asym_id") == 0), apart("entity_id") == 0
        return torch.cat([along, are_copies[..., None], binned(apart("sym_id"), _MAX_COPIES_APART, are_copies)], -1)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """-> msa [s, residues, c] and pair [rows, n, c]."""
        target = batch["target_feat"]
        left = self.left(self.shards.split(target, 0))
        right, from_target = self.right(target), self.target(self.shards.split(target, 0))
        features = self.shards.split(batch["msa_feat"], 1)

        def pair(rows: slice) -> Tensor:
            return left[rows, None] + right + self.offsets(self._relations(batch, rows))

        def msa(rows: slice) -> Tensor:
            return self.msa(features[rows]) + from_target

        return (
            by_bands(msa, len(features), from_target.numel(), target.device),
            by_bands(pair, len(left), right.numel(), target.device),
        )


class Recycled(NamedTuple):
    """What one pass hands to the next."""

    first_row: Tensor  # [n, c]
    pair: Tensor  # [rows, n, c]
    pseudo_beta: Tensor  # [n, 3]


class RecyclingEmbedder(Layer):
    """Adds the last pass to this one (Algorithm 32). The first pass embeds zeros, which adds the biases."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.row_norm, self.pair_norm = nn.LayerNorm(config.msa.width), nn.LayerNorm(config.pair.width)
        self.distances = Linear(_RECYCLED_BINS[2], config.pair.width)

    def forward(self, msa: Tensor, pair: Tensor, last: Recycled | None) -> tuple[Tensor, Tensor]:
        """With gradients off, it overwrites the pair."""
        first_row = msa.new_zeros(1, msa.shape[-1]) if last is None else self.shards.split(last.first_row, 0)

        def recycled(rows: slice) -> Tensor:
            if last is None:
                before, bins = pair.new_zeros(1, pair.shape[-1]), pair.new_zeros(1, self.distances.in_features)
            else:
                own = self.shards.split(last.pseudo_beta, 0)[rows]
                before, bins = last.pair[rows], distance_bins(own, last.pseudo_beta, *_RECYCLED_BINS)
            return pair[rows] + (self.distances(bins) + self.pair_norm(before)).to(pair.dtype)

        return torch.cat([msa[:1] + self.row_norm(first_row).to(msa.dtype), msa[1:]]), rewritten(pair, recycled)


class ExtraMSA(Layer):
    """What the rows outside the clusters tell the pair (Algorithm 2, lines 14 to 16)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.features = Linear(MASK + 3, config.extra_msa.width)
        self.leaves_msa_unread = config.extra_msa.outer_product_first
        self.stack = EvoformerStack(None, config.extra_msa, config.pair, config.train.checkpoint_activations)

    def forward(self, batch: Batch, pair: Tensor, pair_mask: Tensor, seed: Tensor | None) -> Tensor:
        """With gradients off, it overwrites the pair."""
        keys = ("extra_msa", "extra_has_deletion", "extra_deletion_value")
        residues, *deletions = (self.shards.split(batch[key], 0) for key in keys)

        def embedded(rows: slice) -> Tensor:
            counts = torch.stack([x[rows] for x in deletions], -1)
            return self.features(torch.cat([one_hot(residues[rows], MASK + 1, counts.dtype), counts], -1))

        msa = by_bands(embedded, len(residues), residues.shape[1] * self.features.out_features, pair.device)
        msa, pair = self.stack(msa, pair, batch["extra_msa_mask"], pair_mask, seed, inplace=True)
        # In the multimer's order, nothing reads what the last block does to the MSA.
        return Unused.apply(pair, msa) if self.leaves_msa_unread and torch.is_grad_enabled() else pair


class Unused(torch.autograd.Function):
    """Gives tensors that a pass left out a gradient of zero, as optimizers and data parallelism need one for all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *unused: Tensor) -> Tensor:
        ctx.save_for_backward(*unused)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(torch.zeros_like, ctx.saved_tensors)
