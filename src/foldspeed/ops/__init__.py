"""The fused pieces of the Evoformer's layers, each on several backends that give the same numbers."""

from foldspeed.ops.arguments import (
    Affine,
    AttentionWeights,
    OuterWeights,
    PairBiasWeights,
    Residual,
    TransitionWeights,
    TriangleWeights,
)
from foldspeed.ops.backends import BACKENDS, Choice, choose, has_fast_bf16
from foldspeed.ops.dispatch import Ops, attention, compute_dtype
from foldspeed.ops.shards import WHOLE, Shards

__all__ = [
    "BACKENDS",
    "WHOLE",
    "Affine",
    "AttentionWeights",
    "Choice",
    "Ops",
    "OuterWeights",
    "PairBiasWeights",
    "Residual",
    "Shards",
    "TransitionWeights",
    "TriangleWeights",
    "attention",
    "choose",
    "compute_dtype",
    "has_fast_bf16",
]
