"""Every random choice behind an example. The rates are AlphaFold's (Jumper et al. 2021, Supplementary Section 1.2)."""

from dataclasses import dataclass

import numpy as np

from foldspeed.config import FeatureConfig
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ATOM_INDEX, MASK, UNKNOWN

_DELETED_BLOCKS = 5
_BLOCK_SHARE = 0.3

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
