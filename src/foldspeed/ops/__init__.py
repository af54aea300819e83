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
from foldspeed.ops.backends import BACKENDS, Choice, choose
from foldspeed.ops.dispatch import Ops, attention
from foldspeed.ops.precision import autocast, device_for, dtype_for
from foldspeed.ops.shards import WHOLE, Shards
from foldspeed.ops.tiled import rows_per_tile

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
    "autocast",
    "choose",
    "device_for",
    "dtype_for",
    "rows_per_tile",
]
