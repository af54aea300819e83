"""Invariant point attention (Algorithm 22)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foldspeed.config import StructureConfig
from foldspeed.nn import Layer, Linear
from foldspeed.protein.frames import Frames

_THIRD = math.sqrt(1 / 3)  # Scalars, points and the pair each give a third of the scores' variance.


class Band(NamedTuple):
    """Some of this rank's rows of the normed pair. All layers see the same, as they share their weights."""

    rows: slice
    pair: Tensor  # [rows, n, c]
    bias: Tensor  # [heads, rows, n]


class PointAttention(Layer):
    def __init__(self, config: StructureConfig, pair_width: int, bias: bool = True) -> None:
        super().__init__()
        self.config, heads = config, config.heads
        self.query = Linear(config.width, heads * config.head_width, bias=bias)
        self.key_value = Linear(config.width, heads * 2 * config.head_width, bias=bias)
        self.query_points = Linear(config.width, 3 * heads * config.query_points)
        self.key_value_points = Linear(config.width, 3 * heads * (config.query_points + config.value_points))
        self.pair_bias = Linear(pair_width, heads)
        self.point_weights = nn.Parameter(torch.full((heads,), math.log(math.e - 1)))  # Its softplus is 1.
        self.output = Linear(heads * (config.head_width + 4 * config.value_points + pair_width), config.width, "zero")

    def band(self, rows: slice, pair: Tensor, mask: Tensor) -> Band:
        """pair [rows, n, c] and mask [n]."""
        bias = (_THIRD * self.pair_bias(pair).permute(2, 0, 1)).contiguous() - 1e5 * (1 - mask)
        return Band(rows, pair.contiguous(), bias)

    def forward(self, single: Tensor, bands: Iterable[Band], frames: Frames) -> Tensor:
        """single [n, c], the pair and frames [n] -> the update to single."""
        c, n, split = self.config, len(single), self.shards.split
        rotation, origin = frames.rotation, frames.translation[..., None]

        def scalars(layer: Linear) -> Tensor:
            return layer(single).view(n, c.heads, -1).transpose(0, 1)

        def points(layer: Linear) -> Tensor:
            """In the global frame, as [heads, n, points * 3]."""
            placed = torch.baddbmm(origin, rotation, layer(single).view(n, 3, -1))
            return placed.view(n, 3, c.heads, -1).permute(2, 0, 3, 1).flatten(2)

        k, v = scalars(self.key_value).chunk(2, -1)
        k_points, v_points = points(self.key_value_points).split([3 * c.query_points, 3 * c.value_points], -1)
        weight = F.softplus(self.point_weights)[:, None, None] * (_THIRD * math.sqrt(2 / (9 * c.query_points)))

        # -|q - k|² / 2 is q·k - |k|² / 2, less a term that softmax ignores. So one product gives all the scores.
        q = scalars(self.query) * (_THIRD / math.sqrt(c.head_width))
        queries = torch.cat([q, points(self.query_points) * weight, (-0.5 * weight).expand(-1, n, 1)], -1)
        keys = torch.cat([k, k_points, k_points.square().sum(-1, keepdim=True)], -1)
        values, of_values, of_pair = torch.cat([v, v_points], -1), [], []
        for band in bands:
            attention = torch.baddbmm(band.bias, split(queries, 1)[:, band.rows], keys.mT).softmax(-1)
            of_values.append(attention @ values)
            of_pair.append(attention.transpose(0, 1) @ band.pair)

        attended, placed = torch.cat(of_values, 1).split([c.head_width, 3 * c.value_points], -1)
        placed = placed.unflatten(-1, (c.value_points, 3)).permute(1, 3, 0, 2).flatten(2)
        local = split(rotation, 0).mT @ (placed - split(origin, 0))
        lengths = (local.square().sum(1) + 1e-8).sqrt()
        parts = (attended.transpose(0, 1), local, lengths, torch.cat(of_pair))
        return self.shards.gather(self.output(torch.cat([part.flatten(1) for part in parts], -1)), 0, n)
