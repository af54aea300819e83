"""The processes of a job, how they find each other, and what they tell each other apart from tensors."""

import functools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from foldspeed.errors import FoldspeedError, SettingError

_T = TypeVar("_T")

_SECONDS_TO_MEET = 600
_FIRST_PORT, _PORTS = 15_000, 15_000  # Below those that Linux hands out by itself.


@dataclass(frozen=True)
class World:
    """All ranks call each method together. They go through the host, so none waits for a GPU."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, own: _T) -> list[_T]:
        if self.size == 1:
            return [own]
        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, own, self.group)
        return found

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on some rank."""
        if self.size == 1:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int32, device="cpu"), group=self.group)
        return counts.bool().tolist()

    def each(self, function: Callable[[], _T]) -> list[_T]:
        """What the function gives on every rank. If it meets an error that a user can mend, all raise that."""
        if self.size == 1:
            return [function()]
        try:
            own: tuple[Any, Exception | None] = function(), None
        except (FoldspeedError, OSError) as error:
            own = None, error
        results = self.gather(own)
        for _, problem in (own, *results):
            if problem:
                raise problem
        return [result for result, _ in results]

    def first(self, function: Callable[[], _T]) -> _T:
        """As `each`, but only rank 0 runs it."""
        results: list[Any] = self.each(function if self.rank == 0 else lambda: None)
        return results[0]

    @contextmanager
    def first_holds(self, context: AbstractContextManager[object]) -> Iterator[None]:
        with ExitStack() as stack:
            self.first(lambda: stack.enter_context(context) and None)
            yield


ALONE = World()


def current() -> World:
    """That of torch's default process group, if there is one."""
    return _of_group(dist.group.WORLD) if dist.is_available() and dist.is_initialized() else ALONE


@functools.lru_cache(maxsize=1)
def _of_group(group: Any) -> World:
    has_gloo = "gloo" in dist.get_backend_config(group)
    return World(group.rank(), group.size(), group if has_gloo else dist.new_group(backend="gloo"))


class Seat(NamedTuple):
    """This process's place in a job that a launcher started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str = ""
    port: int = 0


def seat(environment: Mapping[str, str] = os.environ) -> Seat | None:
    """From the variables of torchrun, or else of srun. A batch script that does not call srun has no seat."""
    get = environment.get
    try:
        if get("RANK") and get("WORLD_SIZE") and get("MASTER_ADDR"):
            rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
            local = int(get("LOCAL_RANK") or rank), int(get("LOCAL_WORLD_SIZE") or size)
            return Seat(rank, size, *local, environment["MASTER_ADDR"], int(environment["MASTER_PORT"]))
        if (size := int(get("SLURM_STEP_NUM_TASKS") or 1)) > 1:
            step = 64 * int(environment["SLURM_JOB_ID"]) + int(get("SLURM_STEP_ID") or 0)
            return Seat(
                int(environment["SLURM_PROCID"]),
                size,
                int(environment["SLURM_LOCALID"]),
                -(-size // int(get("SLURM_STEP_NUM_NODES") or 1)),
                get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"]),
                int(get("MASTER_PORT") or _FIRST_PORT + step % _PORTS),
            )
    except (KeyError, ValueError) as error:
        cure = "Start the command with torchrun or srun, or unset their variables."
        raise SettingError(f"A variable of the launcher is missing or is no number ({error}). {cure}") from None
    return None


def _first_host(hosts: str) -> str:
    """Of a list such as gpu[07-09,12],big1."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def join(device: torch.device, own: Seat | None = None, store: Any = None) -> World:
    """Make torch's default process group, unless there is one. With no launcher, this process is all of it."""
    if not dist.is_available():
        raise SettingError("This build of torch has no torch.distributed. Install one that has, or use one device.")
    if device.type not in ("cpu", "cuda"):
        raise SettingError(f"Several ranks cannot run on {device.type}. Use cpu or cuda.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        own = own or seat() or Seat(0, 1, 0, 1)
        if store is None:
            store = _store_of_this_attempt(own) if own.size > 1 else dist.HashStore()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=own.rank, world_size=own.size)
    return current()


def _store_of_this_attempt(own: Seat) -> Any:
    """torchrun's store keeps the keys of earlier attempts, and its agents do not agree on how many there were.

    So each rank puts up a random word, and rank 0 answers every word that it sees with a prefix of its own making.
    """
    store, *_ = next(dist.rendezvous(f"tcp://{_bracketed(own.host)}:{own.port}", own.rank, own.size))
    word, deadline = secrets.token_hex(8), time.monotonic() + _SECONDS_TO_MEET
    if own.rank:
        store.set(f"foldspeed/word/{own.rank}", word)
        word = store.get(f"foldspeed/answer/{word}").decode()
        store.set(f"{word}/here/{own.rank}", "")
    absent = set(range(1, own.size) if own.rank == 0 else ())
    while absent := {rank for rank in absent if not store.check([f"{word}/here/{rank}"])}:
        if time.monotonic() > deadline:
            raise FoldspeedError(f"Rank {min(absent)} did not reach {own.host}:{own.port}. See its own output.")
        for key in (f"foldspeed/word/{rank}" for rank in absent):
            if store.check([key]):
                store.set(f"foldspeed/answer/{store.get(key).decode()}", word)
        time.sleep(0.02)
    return dist.PrefixStore(word, store)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
