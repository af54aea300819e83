"""The tile settings that each kernel may take on each family of GPUs. The first of a list is its default.

A launch is of one of three sizes. `narrow` is 16-bit work on at most 128 channels or on heads of at most 32; `wide` is
16-bit work on up to 256 channels or heads of 64; `general` is all the rest, and float32. Attention on at most 16
queries is `short`. `tools/compile_kernels.py` proves that each setting fits, and `tools/tune_kernels.py` finds better.
"""

from typing import NamedTuple

FAMILIES = ("hopper", "blackwell", "ampere", "small", "cdna")


class Tile(NamedTuple):
    """BM, BN and BK, of which a kernel takes those that it has; warps; and the depth of the pipeline of loads."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


_Table = dict[str, dict[str, list[tuple[int, int, int, int, int]]]]

# These fit 100 KB of shared memory, and MI300's 64. Other families take them where they have none of their own.
_SMALL: _Table = {
    "project": {
        "narrow": [(64, 64, 128, 4, 2), (128, 32, 128, 8, 2)],
        "wide": [(64, 32, 256, 8, 2), (64, 32, 256, 4, 2)],
        "general": [(64, 32, 32, 4, 2)],
    },
    "project_backward": {
        "narrow": [(64, 32, 128, 4, 2), (128, 32, 128, 8, 2)],
        "wide": [(64, 32, 256, 8, 2)],
        "general": [(64, 32, 32, 4, 2)],
    },
    "finish": {
        "narrow": [(64, 128, 32, 4, 3), (128, 128, 32, 8, 3)],
        "wide": [(64, 128, 32, 4, 3), (128, 128, 32, 8, 3)],
        "general": [(64, 64, 32, 4, 2)],
    },
    "finish_backward": {
        "narrow": [(64, 32, 128, 4, 2), (128, 64, 128, 8, 2)],
        "wide": [(64, 32, 256, 8, 2), (64, 32, 256, 4, 2)],
        "general": [(64, 32, 32, 4, 2)],
    },
    "transition": {
        "narrow": [(64, 64, 128, 4, 2), (128, 32, 128, 8, 2)],
        "wide": [(64, 32, 256, 8, 2)],
        "general": [(32, 32, 32, 8, 1)],
    },
    "transition_backward": {
        "narrow": [(64, 32, 128, 4, 2), (128, 32, 128, 8, 2)],
        "wide": [(64, 32, 64, 4, 2), (64, 16, 256, 8, 2)],
        "general": [(32, 32, 32, 4, 2)],
    },
    "triangle_output": {
        "narrow": [(64, 32, 128, 4, 2), (64, 64, 128, 8, 1)],
        "wide": [(32, 32, 32, 8, 2)],
        "general": [(16, 32, 16, 4, 2), (32, 32, 16, 8, 2)],
    },
    "triangle_output_backward": {
        "narrow": [(64, 32, 128, 4, 2), (64, 64, 128, 8, 1)],
        "wide": [(64, 32, 64, 4, 2)],
        "general": [(32, 32, 32, 4, 2), (64, 32, 32, 4, 2)],
    },
    "norm_backward": {
        "narrow": [(0, 0, 0, 2, 1), (0, 0, 0, 4, 1)],
        "wide": [(0, 0, 0, 8, 1), (0, 0, 0, 4, 1)],
        "general": [(0, 0, 0, 8, 1)],
    },
    "weight_gradient": {
        "narrow": [(32, 128, 128, 8, 3), (32, 128, 128, 4, 3)],
        "general": [(32, 64, 64, 4, 2)],
    },
    "pack_mask": {"general": [(0, 128, 0, 1, 1)]},
    "attend": {
        "narrow": [(64, 64, 0, 4, 3), (128, 32, 0, 4, 3)],
        "wide": [(32, 32, 0, 4, 2), (64, 32, 0, 4, 2)],
        "general": [(32, 16, 0, 4, 1), (64, 32, 0, 4, 1)],
        "short": [(16, 16, 0, 1, 2)],
    },
    "query_gradient": {
        "narrow": [(64, 64, 0, 4, 3), (64, 32, 0, 4, 3)],
        "wide": [(64, 16, 0, 4, 2), (64, 32, 0, 4, 2)],
        "general": [(16, 16, 0, 4, 1), (32, 16, 0, 4, 1)],
        "short": [(16, 32, 0, 1, 2)],
    },
    "key_gradients": {
        "narrow": [(32, 64, 0, 4, 3), (32, 128, 0, 4, 2)],
        "wide": [(16, 64, 0, 4, 2), (32, 64, 0, 4, 2)],
        "general": [(16, 32, 0, 4, 1)],
        "short": [(16, 32, 0, 2, 1)],
    },
    "bias_gradient": {
        "narrow": [(64, 64, 0, 4, 3), (64, 32, 0, 4, 3)],
        "wide": [(32, 32, 0, 4, 2), (64, 32, 0, 4, 2)],
        "general": [(16, 32, 0, 8, 1), (32, 32, 0, 4, 1)],
        "short": [(16, 32, 0, 2, 2)],
    },
}
_OWN: dict[str, _Table] = {
    "hopper": {
        "weight_gradient": {"narrow": [(64, 128, 128, 4, 3), (32, 128, 128, 8, 3)]},
    },
    "ampere": {
        "attend": {"general": [(64, 16, 0, 4, 2), (64, 32, 0, 4, 1)]},
    },
}

# For widths or mixtures of dtypes at which no other setting fits.
LAST_RESORT = Tile(16, 16, 16, 4, 1)


def candidates(family: str, kernel: str, size: str) -> list[Tile]:
    return [Tile(*tile) for tile in _OWN.get(family, {}).get(kernel, {}).get(size) or _SMALL[kernel][size]]
