"""The plainest `Shards` over real processes, which is enough to prove that the model is right on a shard."""

import torch
import torch.distributed as dist

from foldspeed.ops import Shards


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, grad):
        return _SumOverRanks.apply(grad)


sum_over_ranks = _SumOverRanks.apply


class ProcessShards(Shards):
    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def _start(self, total, rank):
        return total * rank // self.size

    def split(self, whole, dim):
        start, stop = (self._start(whole.shape[dim], rank) for rank in (self.rank, self.rank + 1))
        return whole.narrow(dim, start, stop - start)

    def gather(self, part, dim, total):
        shape = list(part.shape)
        shape[dim] = total
        whole = part.new_zeros(shape)
        assert self.split(whole, dim).shape == part.shape
        self.split(whole, dim).copy_(part)
        return sum_over_ranks(whole)

    def scatter_sum(self, whole, dim):
        return self.split(sum_over_ranks(whole), dim)

    def transpose(self, part, total):
        return self.split(self.gather(part, -3, total).transpose(-3, -2), -3)
