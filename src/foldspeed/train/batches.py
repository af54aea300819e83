"""Which example each step learns from, and its random choices. All follow from the seed, the step and the index."""

import functools
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import torch

from foldspeed.config import Config
from foldspeed.features import Batch, to_device
from foldspeed.workers import cores, in_workers

if TYPE_CHECKING:
    from foldspeed.data import Example

_ORDER, _DROPOUT = 100, 101  # Apart from the streams that `features` takes from the same seed.
_FEWEST_FOR_WORKERS = 50  # Examples. Fewer are made sooner than a worker starts.
_ALL = slice(None)
_T = TypeVar("_T")


class Order(Generic[_T]):
    """An epoch is as long as there are examples, and has each as often as its weight says, to within one."""

    def __init__(self, examples: Sequence[_T], seed: int, weights: np.ndarray | None = None) -> None:
        self.examples, self.seed, weights = examples, seed, np.ones(len(examples)) if weights is None else weights
        self._ends, self._epoch = (
            np.cumsum(weights) * (len(examples) / weights.sum()),
            functools.lru_cache(2)(self._draw),
        )

    def _draw(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(_ORDER, epoch)))
        points = rng.permutation(len(self.examples)) + rng.uniform(1e-6, 1 - 1e-6)
        return self._ends.searchsorted(points).clip(max=len(self.examples) - 1)

    def of_step(self, step: int, size: int) -> list[_T]:
        """Steps are counted from 0."""
        places = (divmod(position, len(self.examples)) for position in range(step * size, (step + 1) * size))
        return [self.examples[self._epoch(epoch)[place]] for epoch, place in places]


def usual_workers(device: torch.device, examples: int, ranks: int = 1) -> int:
    """For one of the `ranks` on this machine. A CPU takes far longer over a step than one worker over its batch."""
    if examples < _FEWEST_FOR_WORKERS:
        return 0
    return 1 if device.type == "cpu" else max(1, min(4, cores() // ranks - 1))


def feed(
    order: Order["Example"],
    config: Config,
    steps: range,
    size: int,
    device: torch.device,
    share: slice = _ALL,
    workers: int = 0,
) -> Generator[Batch, None, None]:
    """The batches of all those steps in order, on the device. `share` picks this rank's from each step."""
    wanted = (
        (example, {"seed": order.seed, "step": step, "index": index})
        for step in steps
        for index, example in list(enumerate(order.of_step(step, size)))[share]
    )
    return batches(wanted, config, device, workers)


def batches(
    wanted: Iterable[tuple["Example", dict[str, Any]]], config: Config, device: torch.device, workers: int = 0
) -> Generator[Batch, None, None]:
    """Of examples, each with the arguments of its `batch`."""

    def tensors(arrays: dict[str, np.ndarray]) -> Batch:
        if device.type != "cuda":
            return {key: torch.from_numpy(x) for key, x in arrays.items()}
        with torch.cuda.device(device):
            return {key: torch.from_numpy(x).contiguous().pin_memory() for key, x in arrays.items()}

    with closing(in_workers(functools.partial(_arrays, config), wanted, workers, tensors)) as made:
        yield from (to_device(batch, device) for batch in made)


def _arrays(config: Config, wanted: tuple["Example", dict[str, Any]]) -> dict[str, np.ndarray]:
    """Arrays go through a pipe with no copy on the way. All are in one layout, wherever they were made."""
    example, draw = wanted
    (dropout,) = np.random.SeedSequence(draw["seed"], spawn_key=(_DROPOUT, draw["step"], draw["index"])).generate_state(
        1
    )
    arrays = {key: x.contiguous().numpy() for key, x in example.batch(config, **draw).items()}
    return arrays | {"dropout_seed": np.array(dropout, np.int64)}
