"""A made-up host, whose layers have the names that Boltz's have."""

import torch
from torch import nn

from foldspeed.nn.base import randomise


class Transition(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.fc3 = nn.LayerNorm(width), nn.Linear(2 * width, width)
        self.fc1, self.fc2 = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)

    def forward(self, x, chunk_size=None, use_new_kernel=False, extra=None):
        assert not use_new_kernel
        x = self.norm(x if extra is None else x + extra)
        return self.fc3(nn.functional.silu(self.fc1(x)) * self.fc2(x))


class Triangle(nn.Module):
    def __init__(self, equation, width=16):
        super().__init__()
        self.equation, self.norm_in, self.norm_out = equation, nn.LayerNorm(width), nn.LayerNorm(width)
        self.p_in, self.g_in, self.p_out, self.g_out = (nn.Linear(width, x * width) for x in (2, 2, 1, 1))

    def forward(self, x, mask):
        x = self.norm_in(x)
        sides = (self.p_in(x) * self.g_in(x).sigmoid() * mask[..., None]).chunk(2, -1)
        return self.p_out(self.norm_out(torch.einsum(self.equation, *sides))) * self.g_out(x).sigmoid()


class Trunk(nn.Module):
    def __init__(self, transition=Transition):
        super().__init__()
        torch.manual_seed(0)
        self.triangles = nn.ModuleList(map(Triangle, ("bikc,bjkc->bijc", "bkic,bkjc->bijc")))
        self.transition = transition()
        randomise(self)

    def forward(self, x):
        for layer in self.triangles:
            x = x + layer(x, (x[..., 0] > -1).float())
        return x + self.transition(x)
