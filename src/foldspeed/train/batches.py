"""Which example each step learns from, and its random choices. All follow from the seed, the step and the index."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch

from foldspeed.config import FeatureConfig
from foldspeed.features import Batch, to_device, training_features

if TYPE_CHECKING:
    from foldspeed.data import Example

_ORDER, _DROPOUT = 100, 101  # Apart from the streams that `features` takes from the same seed.
_AHEAD = 2
_ALL = slice(None)


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch))).permutation(count)


def examples_of(examples: Sequence["Example"], seed: int, step: int, size: int) -> list["Example"]:
    """The examples of a step, counted from 0. Each epoch takes every example once."""
    places = (divmod(position, len(examples)) for position in range(step * size, (step + 1) * size))
    return [examples[_order(seed, epoch, len(examples))[place]] for epoch, place in places]


def batch_of(example: "Example", config: FeatureConfig, seed: int, step: int, index: int) -> Batch:
    (dropout_seed,) = np.random.SeedSequence(seed, spawn_key=(_DROPOUT, step, index)).generate_state(1)
    batch = training_features(*example.load(), config, seed=seed, step=step, index=index)
    return batch | {"dropout_seed": torch.tensor(int(dropout_seed))}


def feed(
    examples: Sequence["Example"],
    config: FeatureConfig,
    seed: int,
    steps: range,
    size: int,
    device: torch.device,
    share: slice = _ALL,
) -> Generator[Batch, None, None]:
    """The batches of all those steps in order, on the device. `share` picks this rank's from each step."""
    makers = (
        functools.partial(batch_of, example, config, seed, step, index)
        for step in steps
        for index, example in list(enumerate(examples_of(examples, seed, step, size)))[share]
    )
    # A CPU has no core to spare for making the next batch meanwhile.
    return (make() for make in makers) if device.type == "cpu" else _made_ahead(makers, device)


def _made_ahead(makers: Iterator[Callable[[], Batch]], device: torch.device) -> Generator[Batch, None, None]:
    """An error in making a batch is raised only when its turn comes."""

    def pinned(make: Callable[[], Batch]) -> Batch:
        if device.type != "cuda":
            return make()
        with torch.cuda.device(device):
            return {key: x.contiguous().pin_memory() for key, x in make().items()}

    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(pinned, make) for make in itertools.islice(makers, _AHEAD))
        while coming:
            batch = coming.popleft().result()
            coming.extend(thread.submit(pinned, make) for make in itertools.islice(makers, 1))
            yield to_device(batch, device)
