"""Which example each step learns from, and its random choices. All follow from the seed, the step and the index."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from foldspeed.config import FeatureConfig
from foldspeed.features import Batch, training_features

if TYPE_CHECKING:
    from foldspeed.data import Example

_ORDER, _DROPOUT = 100, 101  # Apart from the streams that `features` takes from the same seed.


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch))).permutation(count)


def examples_of(examples: Sequence["Example"], seed: int, step: int, size: int) -> list["Example"]:
    """The examples of a step, counted from 0. Each epoch takes every example once."""
    places = (divmod(position, len(examples)) for position in range(step * size, (step + 1) * size))
    return [examples[_order(seed, epoch, len(examples))[place]] for epoch, place in places]


def batches_of(examples: Sequence["Example"], config: FeatureConfig, seed: int, step: int) -> Iterator[Batch]:
    for index, example in enumerate(examples):
        (dropout_seed,) = np.random.SeedSequence(seed, spawn_key=(_DROPOUT, step, index)).generate_state(1)
        batch = training_features(*example.load(), config, seed=seed, step=step, index=index)
        yield batch | {"dropout_seed": torch.tensor(int(dropout_seed))}
