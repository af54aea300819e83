"""The Evoformer's layers, blocks and stacks. Algorithm numbers are those of Jumper et al. 2021."""

from foldspeed.nn.base import Layer, Linear
from foldspeed.nn.evoformer import EvoformerBlock, EvoformerStack, PairBlock, PairStack
from foldspeed.nn.layers import (
    ColumnAttention,
    GlobalAttention,
    OuterProductMean,
    RowAttention,
    Transition,
    TriangleAttention,
    TriangleMultiplication,
)
from foldspeed.nn.tuning import add_lora, freeze, merged_state

__all__ = [
    "ColumnAttention",
    "EvoformerBlock",
    "EvoformerStack",
    "GlobalAttention",
    "Layer",
    "Linear",
    "OuterProductMean",
    "PairBlock",
    "PairStack",
    "RowAttention",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
    "add_lora",
    "freeze",
    "merged_state",
]
