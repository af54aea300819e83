"""Checks that run on real processes. Starting those takes seconds, so one start serves several checks."""

import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import foldspeed as fs
from foldspeed.parallel.launch import launch
from foldspeed.parallel.parts import local


def on_ranks(count, *checks):
    """Each check takes no argument, and is run on all ranks together."""
    launch(partial(_run, checks), count, torch.device("cpu"))


def _run(checks, _):
    warnings.simplefilter("error", FutureWarning)
    warnings.filterwarnings("error", "FSDP2")
    for check in checks:
        torch.manual_seed(0)
        check()


def whole_gradients(model):
    return {name: model.whole(name, x.grad) for name, x in model.module.named_parameters() if x.grad is not None}


def held_bytes(tensors):
    return sum(local(x).nbytes for x in tensors)


class Awkward(nn.Module):
    """All that data parallelism tends to get wrong."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last, self.unused, self.seldom = (nn.Linear(5, 5) for _ in range(4))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5)) for _ in range(2))
        self.tied = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.last.weight = self.tied[1].weight = self.first.weight
        self.blocks[0][0].bias.requires_grad_(False)
        self.blocks[1].register_parameter("forgotten", nn.Parameter(torch.randn(3)))
        self.free, self.scalar = nn.Parameter(torch.randn(1), requires_grad=False), nn.Parameter(torch.rand(()) + 1)
        self.register_buffer("offset", torch.randn(5))
        self.double()

    def forward(self, x, takes_seldom=False):
        x = self.first(x + self.offset) * self.scalar + self.free
        for block in (*self.blocks, *self.tied):
            x = x + block(x).tanh()
        return self.last(self.seldom(x) if takes_seldom else x)


PLAN = {"blocks.*.0": "paired_column", "blocks.*.2": "paired_row", "seldom": "row", "unused": "column"}
EXAMPLES = 8


def learn(model, optimizer, steps, after_step=lambda: None):
    """-> the gradient's norm in each step. Only the first example of every other step takes `seldom`."""
    own = range(getattr(model, "data_rank", 0), EXAMPLES, getattr(model, "data_size", 1))
    norms = []
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.randn(EXAMPLES, 3, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        for i in own:
            with model.no_sync() if hasattr(model, "no_sync") and i != own[-1] else torch.enable_grad():
                (model(inputs[i], i == 0 and step % 2 == 1).square().mean() / len(own)).backward()
        norms.append(fs.clip_grad_norm_(model, 0.5))
        with torch.no_grad():
            model(inputs[0])  # It must leave no weights gathered, which would then be stale.
        optimizer.step()
        after_step()
    return norms


def assert_same_on_all_ranks(tensors):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), tensors)
    for theirs in everyone:
        torch.testing.assert_close(theirs, everyone[0], rtol=0, atol=0)
