"""Blocks and stacks.

They take this rank's rows of the MSA and of the pair, and whole masks. In training, `seed` (an integer tensor) fixes
the dropout; without it the seed comes from torch's generator. With gradients off a block works in place on all but its
inputs, and `inplace=True` gives it those too. So a hook on a sub-layer must copy what it keeps.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from foldspeed.config import MSAConfig, PairConfig, TemplateConfig
from foldspeed.memory import release_freed
from foldspeed.nn.bands import rewritten
from foldspeed.nn.base import Layer
from foldspeed.nn.dropout import dropout_scale, seeds
from foldspeed.nn.layers import (
    ColumnAttention,
    GlobalAttention,
    OuterProductMean,
    RowAttention,
    Transition,
    TriangleAttention,
    TriangleMultiplication,
)
from foldspeed.ops import Residual

_MSA, _PAIR, _TEMPLATE = MSAConfig(), PairConfig(), TemplateConfig()


class PairBlock(Layer):
    """The five layers that update the pair (Algorithm 6, lines 6 to 10; with `attention_first`, Algorithm 16)."""

    def __init__(self, config: PairConfig = _PAIR, attention_first: bool = False) -> None:
        super().__init__()
        self.dropout, self.attention_first = config.dropout, attention_first
        self.outgoing = TriangleMultiplication(config.width, config.triangle_width)
        self.incoming = TriangleMultiplication(config.width, config.triangle_width)
        self.starting = TriangleAttention(config.width, config.heads, config.head_width)
        self.ending = TriangleAttention(config.width, config.heads, config.head_width)
        self.transition = Transition(config.width, config.transition_factor)

    def forward(self, pair: Tensor, mask: Tensor, seed: Tensor | None = None, inplace: bool = False) -> Tensor:
        """pair [rows, n, c] and mask [n, n] -> pair."""
        n, width = pair.shape[-2:]
        scale = dropout_scale(seeds(seed, 1, self.training, pair.device)[0], self.dropout, 4, n, width)
        # The dropout of each layer is shared along its rows, but for `incoming`, which shares along the pair's rows.
        shared = [None] * 4 if scale is None else [scale[0], self.shards.split(scale[1, :, None], 0), *scale[2:]]
        layers = list(zip((self.outgoing, self.incoming, self.starting, self.ending), shared, strict=True))
        for layer, own_scale in layers[2:] + layers[:2] if self.attention_first else layers:
            pair = layer(pair, mask, Residual(pair, own_scale, inplace))
            pair, mask, inplace = self.shards.transpose(pair, n, spare=pair), mask.mT, True
        return self.transition(pair, Residual(pair, inplace=True))


class EvoformerBlock(Layer):
    """One round of exchange between the MSA and the pair (Algorithm 6; with global columns, Algorithm 18)."""

    def __init__(self, msa: MSAConfig = _MSA, pair: PairConfig = _PAIR) -> None:
        super().__init__()
        self.dropout, self.outer_product_first = msa.dropout, msa.outer_product_first
        columns = GlobalAttention if msa.global_columns else ColumnAttention
        self.row_attention = RowAttention(msa.width, pair.width, msa.heads, msa.head_width)
        self.column_attention = columns(msa.width, msa.heads, msa.head_width)
        self.msa_transition = Transition(msa.width, msa.transition_factor)
        self.outer_product = OuterProductMean(msa.width, msa.outer_width, pair.width)
        self.pair = PairBlock(pair)

    def forward(
        self,
        msa: Tensor,
        pair: Tensor,
        msa_mask: Tensor,
        pair_mask: Tensor,
        seed: Tensor | None = None,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """msa [s, n, c], pair [n, n, c], msa_mask [s, n] and pair_mask [n, n] -> msa and pair."""
        (s, n), column_mask = msa_mask.shape[-2:], msa_mask.mT
        msa_seed, pair_seed = seeds(seed, 2, self.training, msa.device)
        if self.outer_product_first:
            pair = self.outer_product(self.shards.transpose(msa, s), column_mask, Residual(pair, inplace=inplace))

        scale = dropout_scale(msa_seed, self.dropout, n, msa.shape[-1])
        msa = self.row_attention(msa, pair, msa_mask, Residual(msa, scale, inplace))
        columns, spare = self.shards.transpose(msa, s), None if torch.is_grad_enabled() else msa
        del msa
        columns = self.column_attention(columns, column_mask, Residual(columns, inplace=True))
        columns = self.msa_transition(columns, Residual(columns, inplace=True))

        if not self.outer_product_first:
            pair = self.outer_product(columns, column_mask, Residual(pair, inplace=inplace))
        rows = self.shards.start_transpose(columns, n, spare)  # The MSA travels while the pair is updated.
        del columns
        pair = self.pair(pair, pair_mask, pair_seed, inplace=True)
        return rows(), pair


def _after_releasing(block: nn.Module, *arguments: Any) -> Any:
    # What each block keeps pins the heap between the tensors that it freed. Those holes would double a step's memory.
    if not torch.compiler.is_compiling() and any(x.is_cpu and x.nbytes >= 2**20 for x in arguments[:2]):
        release_freed()
    return block(*arguments)


class _Stack(nn.Module):
    """With `checkpoint_activations`, training keeps only each block's inputs and runs the block again in backward."""

    def __init__(self, blocks: list[nn.Module], checkpoint_activations: bool) -> None:
        super().__init__()
        self.blocks, self.checkpoint_activations = nn.ModuleList(blocks), checkpoint_activations

    def owns_outputs(self) -> bool:
        """Whether a block may overwrite the output of the one before. A hook may be keeping it."""
        hooked = any(block._forward_hooks or block._forward_pre_hooks for block in self.blocks)
        return not (hooked or torch.is_grad_enabled())

    def run(self, block: nn.Module, *arguments: Any) -> Any:
        if self.checkpoint_activations and torch.is_grad_enabled():
            return checkpoint(_after_releasing, block, *arguments, use_reentrant=False, preserve_rng_state=False)
        return block(*arguments)


class EvoformerStack(_Stack):
    """Evoformer blocks, one after another. `blocks` overrides the number in `msa`."""

    def __init__(
        self,
        blocks: int | None = None,
        msa: MSAConfig = _MSA,
        pair: PairConfig = _PAIR,
        checkpoint_activations: bool = True,
    ) -> None:
        msa = msa if blocks is None else replace(msa, blocks=blocks)
        super().__init__([EvoformerBlock(msa, pair) for _ in range(msa.blocks)], checkpoint_activations)

    def forward(
        self,
        msa: Tensor,
        pair: Tensor,
        msa_mask: Tensor,
        pair_mask: Tensor,
        seed: Tensor | None = None,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """As `EvoformerBlock`."""
        owned = self.owns_outputs()
        for block, own_seed in zip(self.blocks, seeds(seed, len(self.blocks), self.training, msa.device), strict=True):
            msa, pair = self.run(block, msa, pair, msa_mask, pair_mask, own_seed, inplace and owned)
            inplace = True
        return msa, pair


class PairStack(_Stack):
    """The template pair stack (Algorithm 16)."""

    def __init__(
        self, config: TemplateConfig = _TEMPLATE, checkpoint_activations: bool = True, attention_first: bool = True
    ) -> None:
        super().__init__(
            [PairBlock(config.pair, attention_first) for _ in range(config.blocks)], checkpoint_activations
        )
        self.norm = nn.LayerNorm(config.pair.width)

    def forward(self, pair: Tensor, mask: Tensor, seed: Tensor | None = None, inplace: bool = False) -> Tensor:
        """As `PairBlock`, with a norm at the end."""
        owned = self.owns_outputs()
        for block, own_seed in zip(self.blocks, seeds(seed, len(self.blocks), self.training, pair.device), strict=True):
            pair, inplace = self.run(block, pair, mask, own_seed, inplace and owned), True
        return rewritten(pair, lambda rows: self.norm(pair[rows])) if inplace and owned else self.norm(pair)
