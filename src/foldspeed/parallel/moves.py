"""Moving tensors between the ranks of a group, each of which holds a chunk of one axis, as `torch.chunk` cuts them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foldspeed.ops import Shards

_Move = Callable[[Tensor], Tensor]


def chunk(total: int, rank: int, size: int) -> tuple[int, int]:
    """Its start and its length. The last ranks may have none."""
    most = -(-total // size)
    start = min(total, rank * most)
    return start, min(most, total - start)


def moved(x: Tensor, forward: _Move, backward: _Move) -> Tensor:
    """`forward(x)`, whose gradient `backward` takes back."""
    return _Moved.apply(x, forward, backward) if torch.is_grad_enabled() and x.requires_grad else forward(x)


def same(x: Tensor) -> Tensor:
    return x


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Move, backward: _Move) -> Tensor:
        ctx.move = backward
        return forward(x).detach()  # Not a view, to autograd, so that the caller may change it in place.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move(grad), None, None


class GroupShards(Shards):
    """`Shards` over a process group. What is sent never depends on strides, which ranks need not agree on."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def __deepcopy__(self, _: object) -> "GroupShards":
        return self

    def part(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        return whole.narrow(dim, *chunk(whole.shape[dim], rank, self.size))

    def split(self, whole: Tensor, dim: int) -> Tensor:
        return self.part(whole, dim, self.rank)

    def gather(self, part: Tensor, dim: int, total: int) -> Tensor:
        return moved(part, lambda x: self.joined(x, dim, total), lambda grad: self.scatter_sum(grad, dim))

    def joined(self, part: Tensor, dim: int, total: int) -> Tensor:
        """`gather`, with no gradient."""
        shape, others = list(part.shape), self._others()
        shape[dim] = total
        whole = part.new_empty(shape)
        places = [self.part(whole, dim, rank) for rank in others]
        arrived = self._exchange(others, [part] * len(others), places, True)
        self.split(whole, dim).copy_(part)
        for place, block in zip(places, arrived(), strict=True):
            place.copy_(block)
        return whole

    def scatter_sum(self, whole: Tensor, dim: int) -> Tensor:
        own, others = self.split(whole, dim), self._others()
        arrived = self._exchange(others, [self.part(whole, dim, rank) for rank in others], [own] * len(others))
        # Two values of 16 bits are added exactly and rounded once. More would be rounded each time.
        wide = torch.promote_types(own.dtype, torch.float32) if self.size > 2 else own.dtype
        total = own.to(wide, memory_format=torch.contiguous_format, copy=True)
        for block in arrived():
            total += block
        return total.to(own.dtype)

    def summed(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)  # gloo is silently wrong on a strided view.
        dist.all_reduce(total, group=self.group)
        return total

    def all_have(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these are the same on every rank, to judge by their sums. It waits for the device."""
        sizes = [x.detach().float().nan_to_num().abs().sum(dtype=torch.float64) + x.numel() for x in tensors]
        found = self.joined(torch.stack(sizes).log1p().sum()[None], 0, self.size)
        return torch.allclose(found, found[0], rtol=0, atol=1e-6)

    def in_turn(self, part: Tensor, total: int) -> Iterator[tuple[slice, Tensor]]:
        for step in range(self.size):
            other = (step - self.rank) % self.size
            start, length = chunk(total, other, self.size)
            peers = [other] if other != self.rank else []
            like = part.new_empty(()).expand(length, *part.shape[1:])
            blocks = self._exchange(peers, [part] * len(peers), [like] * len(peers))()
            yield slice(start, start + length), blocks.pop() if peers else part

    def transpose(self, part: Tensor, total: int, spare: Tensor | None = None) -> Tensor:
        if torch.is_grad_enabled():
            columns = part.shape[-2]
            return moved(part, lambda x: self._begin(x, total)(), lambda grad: self._begin(grad, columns)())
        # With one rank after another, so that little is in flight. A square's blocks can then trade places.
        out = self._room(part, total, spare)
        for step in range(self.size):
            self._begin(part, total, out, [(step - self.rank) % self.size])()
        return out

    def start_transpose(self, part: Tensor, total: int, spare: Tensor | None = None) -> Callable[[], Tensor]:
        if not torch.is_grad_enabled():
            return self._begin(part, total, self._landing(part, total, spare))
        if torch._C._current_graph_task_id() != -1:  # A recomputation mostly ends before it asks for the result.
            return lambda: self.transpose(part, total)
        # One move starts the exchange and a second ends it. Backward meets the second first, and so they swap jobs.
        columns, pending = part.shape[-2], []

        def start(x: Tensor, total: int) -> Tensor:
            out = self._landing(x, total, None)
            pending.append(self._begin(x, total, out))
            return out

        def end(_: Tensor) -> Tensor:
            return pending.pop()()

        token = moved(part, lambda x: _placeholder(x, start(x, total).shape), end)
        return lambda: moved(token, end, lambda grad: _placeholder(start(grad, columns), grad.shape))

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    def _room(self, part: Tensor, total: int, spare: Tensor | None) -> Tensor:
        shape = (*part.shape[:-3], chunk(part.shape[-2], self.rank, self.size)[1], total, part.shape[-1])
        return spare if spare is not None and spare.dtype == part.dtype else part.new_empty(shape)

    def _landing(self, part: Tensor, total: int, spare: Tensor | None) -> Tensor:
        """As `_room`, but laid out so that each rank's block arrives in its place and needs no buffer meanwhile."""
        room = self._room(part, total, spare)
        if not room.is_contiguous():  # It has been laid out so before.
            return room
        return room.view(*room.shape[:-3], total, room.shape[-3], room.shape[-1]).transpose(-3, -2)

    def _begin(
        self, part: Tensor, total: int, out: Tensor | None = None, ranks: Sequence[int] | None = None
    ) -> Callable[[], Tensor]:
        """Starts the transposition with some ranks. What it gives ends it. Until then `part` must not change."""
        result = self._room(part, total, None) if out is None else out
        peers = self._others() if ranks is None else [rank for rank in ranks if rank != self.rank]
        places = [self.part(result, -2, rank).transpose(-3, -2) for rank in peers]
        arrived = self._exchange(peers, [self.part(part, -2, rank) for rank in peers], places, result is not part)
        if ranks is None or self.rank in ranks:
            own = self.split(part, -2)
            self.split(result, -2).transpose(-3, -2).copy_(own.clone() if result is part else own)

        def end() -> Tensor:
            for place, block in zip(places, arrived(), strict=True):
                place.copy_(block)
            return result

        return end

    def _exchange(
        self, peers: list[int], blocks: list[Tensor], like: list[Tensor], may_fill: bool = False
    ) -> Callable[[], list[Tensor]]:
        """Sends a block to each peer. What it gives waits for theirs, which have the shapes of `like`, or are those."""
        if not peers:
            return list
        sent = [x.contiguous() for x in _distinct(blocks)]
        coming = [x if may_fill and x.is_contiguous() else blocks[0].new_empty(x.shape) for x in like]
        steps = [
            dist.P2POp(verb, x, group=self.group, group_peer=peer)
            for i, peer in enumerate(peers)
            for verb, x in ((dist.irecv, coming[i]), (dist.isend, sent[i % len(sent)]))
            if x.numel()
        ]
        return _Exchange(dist.batch_isend_irecv(steps) if steps else [], sent, coming)


class _Exchange:
    """Tensors in flight."""

    def __init__(self, requests: list[Any], sent: list[Tensor], coming: list[Tensor]) -> None:
        self.requests, self.sent, self.coming = requests, sent, coming

    def __call__(self) -> list[Tensor]:
        requests, coming, self.requests = self.requests, self.coming, []
        for request in requests:
            request.wait()
        self.sent, self.coming = [], []
        return coming

    def __del__(self) -> None:
        # Activation checkpointing breaks off a recomputation once it has what it needs. The peers still send.
        with suppress(RuntimeError):
            self()


def _distinct(blocks: list[Tensor]) -> list[Tensor]:
    return blocks[:1] if all(x is blocks[0] for x in blocks) else blocks


def _placeholder(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_zeros(()).expand(*shape)
