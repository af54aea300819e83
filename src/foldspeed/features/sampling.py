"""Every random choice behind an example. The rates are AlphaFold's (Jumper et al. 2021, Supplementary Section 1.2)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foldspeed.config import FeatureConfig
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ATOM_INDEX, MASK, UNKNOWN

_DELETED_BLOCKS = 5
_BLOCK_SHARE = 0.3
_INTERFACE, _MOST_TRIES = 10.0, 1000  # Å between Cα atoms, and how many residues are tried for one.

# A hidden residue becomes any amino acid, becomes one drawn from its column, stays, or becomes the mask token.
_CORRUPTION_EDGES = np.cumsum([0.1, 0.1, 0.1])


@dataclass(frozen=True, eq=False)
class MSASample:
    """The choices of one pass. Rows are numbered as in the alignment."""

    cluster_rows: np.ndarray  # [s] the cluster centres, the query first
    extra_rows: np.ndarray  # [e] the other rows that the extra MSA shows; there may be none
    masked_msa: np.ndarray  # [s, n] the centres after corruption
    bert_mask: np.ndarray  # [s, n] bool: where the model is asked for the true residue


def sample_msa(alignment: Alignment, config: FeatureConfig, rng: np.random.Generator) -> MSASample:
    """Choose the centres and the extra rows, and corrupt the centres."""
    depth = len(alignment.rows)
    order = np.arange(depth)
    rng.shuffle(order[1:])
    centres, others = order[: config.clusters], order[config.clusters :]

    masked = alignment.rows[centres]
    hidden = rng.random(masked.shape) < config.mask_rate
    rows, columns = np.nonzero(hidden)
    count = len(rows)
    outcomes: list[np.ndarray] = [
        rng.integers(UNKNOWN, size=count),
        alignment.rows[rng.integers(depth, size=count), columns],  # A random row's residue follows the profile.
        masked[rows, columns],
        np.array(MASK),
    ]
    masked[rows, columns] = np.choose(_CORRUPTION_EDGES.searchsorted(rng.random(count)), outcomes)
    return MSASample(centres, others[: config.extra_rows], masked, hidden)


def surviving_rows(depth: int, rng: np.random.Generator) -> np.ndarray:
    """The rows left by block deletion (Algorithm 1). Neighbours are often related, so whole families go at once."""
    kept = np.ones(depth, bool)
    for start in rng.integers(depth, size=_DELETED_BLOCKS):
        kept[start : start + int(_BLOCK_SHARE * depth)] = False
    kept[0] = True
    return np.flatnonzero(kept)


def sample_crop(chain: Chain, size: int, rng: np.random.Generator) -> slice:
    """A window of at most `size` residues, uniform among those that hold a resolved Cα if there is one."""
    length = len(chain.sequence)
    if length <= size:
        return slice(0, length)
    resolved_before = np.concatenate([[0], np.cumsum(chain.mask[:, ATOM_INDEX["CA"]] > 0)])
    starts = np.flatnonzero(resolved_before[size:] > resolved_before[:-size])
    start = int(rng.choice(starts) if len(starts) else rng.integers(length - size + 1))
    return slice(start, start + size)


def sample_complex_crop(chains: Sequence[Chain], size: int, spatial: float, rng: np.random.Generator) -> np.ndarray:
    """At most `size` residues, numbered through all chains, in order (Evans et al. 2021, Algorithms 1 and 2).

    With the chance `spatial` they are those around one at an interface, and otherwise a stretch of each chain.
    """
    lengths = np.array([len(x.sequence) for x in chains])
    if lengths.sum() <= size:
        return np.arange(lengths.sum())
    if len(chains) > 1 and rng.random() < spatial and len(around := _around_an_interface(chains, rng)):
        return np.sort(around[:size])
    parts, room, rest = [], size, lengths.sum()
    for i in rng.permutation(len(chains)):
        rest -= lengths[i]
        taken = int(rng.integers(min(lengths[i], max(0, room - rest)), min(lengths[i], room) + 1))
        window, room = sample_crop(chains[i], taken, rng) if taken else slice(0, 0), room - taken
        parts.append(lengths[:i].sum() + np.arange(window.start, window.stop))
    return np.sort(np.concatenate(parts))


def _around_an_interface(chains: Sequence[Chain], rng: np.random.Generator) -> np.ndarray:
    """The resolved residues by their distance from one that is near another chain. Empty if none is found."""
    resolved = np.flatnonzero(np.concatenate([x.mask[:, ATOM_INDEX["CA"]] for x in chains]))
    points = np.concatenate([x.positions[:, ATOM_INDEX["CA"]] for x in chains])[resolved]
    chain_of = np.repeat(np.arange(len(chains)), [len(x.sequence) for x in chains])[resolved]
    for centre in rng.permutation(len(points))[:_MOST_TRIES]:
        apart = np.linalg.norm(points - points[centre], axis=1)
        if (apart[chain_of != chain_of[centre]] < _INTERFACE).any():
            return resolved[np.argsort(apart, kind="stable")]
    return resolved[:0]
