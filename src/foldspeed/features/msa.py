"""The features of the clustered and the extra MSA, given the random choices (Jumper et al. 2021, Supp. Table 1)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from foldspeed.features.batch import Batch
from foldspeed.features.chains import Window
from foldspeed.features.sampling import MSASample
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import GAP, MASK

_TOKENS = MASK + 1

# The channels of msa_feat, after the centre's own one-hot token.
_HAS_DELETION = _TOKENS
_DELETION_VALUE = _TOKENS + 1
_PROFILE = slice(_TOKENS + 2, 2 * _TOKENS + 2)
_DELETION_MEAN = _PROFILE.stop

_CHUNK_CELLS = 1 << 20  # How much of the alignment is worked on at once, so that memory does not grow with its depth.


def msa_features(
    alignment: Alignment, samples: Sequence[MSASample], window: Window = slice(None), multimer: bool = False
) -> Batch:
    """One pass for each sample. As in AlphaFold, rows are clustered on their whole length, then cut to `window`."""
    rows, deletions = alignment.rows[:, window], alignment.deletions[:, window]
    centres = np.stack([sample.cluster_rows for sample in samples])
    extras = np.stack([sample.extra_rows for sample in samples])

    msa_feat = np.zeros((*centres.shape, rows.shape[1], _DELETION_MEAN + 1), np.float32)
    for sample, out in zip(samples, msa_feat, strict=True):
        _describe_clusters(alignment, sample, window, out, multimer)

    extra_msa, extra_deletions = rows[extras].astype(np.int64), deletions[extras].astype(np.float32)
    extra_mask = np.ones_like(extra_deletions)
    if not extras.size:
        # The extra stack changes the pair even when it has nothing to read, so it must be given a row to run on.
        shape = len(samples), 1, rows.shape[1]
        extra_msa = np.zeros(shape, np.int64)
        extra_deletions, extra_mask = np.zeros(shape, np.float32), np.zeros(shape, np.float32)

    arrays = {
        "msa_feat": msa_feat,
        "msa_mask": np.ones(msa_feat.shape[:-1], np.float32),
        "true_msa": rows[centres].astype(np.int64),
        "bert_mask": np.stack([sample.bert_mask[:, window] for sample in samples], dtype=np.float32),
        "extra_msa": extra_msa,
        "extra_msa_mask": extra_mask,
        "extra_has_deletion": np.minimum(extra_deletions, 1),
        "extra_deletion_value": _squash(extra_deletions),
    }
    return {key: torch.from_numpy(np.ascontiguousarray(array)) for key, array in arrays.items()}


def nearest_centres(centres: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """centres [s, n] and rows [m, n] -> [m]: the centre that has most residues in common with each row.

    Gaps and mask tokens agree with nothing, and a tie goes to the first centre.
    """
    return np.concatenate([np.empty(0, np.int64), *(x.argmax(-1) for x in _agreements(centres, rows))])


def _shared_centres(centres: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The multimer's way -> rows, their centres and their weights. A tie is shared, and a row weighs as n centres."""
    ties = [np.empty((0, len(centres)), bool), *(x == x.max(-1, keepdims=True) for x in _agreements(centres, rows))]
    numbers, nearest = np.concatenate(ties).nonzero()
    return numbers, nearest, (rows.shape[1] / np.bincount(numbers)[numbers]).astype(np.float32)


def _agreements(centres: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    count, length = centres.shape
    offsets = np.arange(length, dtype=np.int32) * _TOKENS
    holders = np.zeros((length * _TOKENS, count), np.float32)
    holders[centres + offsets, np.arange(count)[:, None]] = centres < GAP
    table = torch.from_numpy(holders)
    # This is the product of the one-hot rows with the table, without the 22 in 23 terms that are zero.
    for chunk in _chunks(*rows.shape):
        yield functional.embedding_bag(torch.from_numpy(rows[chunk] + offsets), table, mode="sum").numpy()


def _describe_clusters(
    alignment: Alignment, sample: MSASample, window: Window, out: np.ndarray, multimer: bool
) -> None:
    """Fill out [s, n, 49], which holds zeros. Every row joins a cluster, whether the extra MSA shows it or not."""
    count, length, _ = out.shape
    cells = np.arange(count * length).reshape(count, length)
    deletions = alignment.deletions[sample.cluster_rows][:, window].astype(np.float32)

    # The centre counts as it is after corruption, or the profile would give the hidden residues away.
    tokens = np.zeros((count, length, _TOKENS), np.float32)
    tokens.reshape(-1)[cells * _TOKENS + sample.masked_msa[:, window]] = 1
    out[..., :_TOKENS] = tokens
    out[..., _HAS_DELETION] = np.minimum(deletions, 1)
    out[..., _DELETION_VALUE] = _squash(deletions)

    members = np.delete(np.arange(len(alignment.rows)), sample.cluster_rows)
    if multimer:
        numbers, nearest, weights = _shared_centres(sample.masked_msa, alignment.rows[members])
        members = members[numbers]
    else:
        nearest, weights = (
            nearest_centres(sample.masked_msa, alignment.rows[members]),
            np.ones(len(members), np.float32),
        )
    deletion_sums, shown, skipped = deletions.flatten(), alignment.rows[:, window], alignment.deletions[:, window]
    for chunk in _chunks(len(members), length):
        # Flat indices, and values of the target's dtype, keep np.add.at on its fast path.
        targets, numbers, shares = cells[nearest[chunk]].ravel(), members[chunk], weights[chunk].repeat(length)
        np.add.at(tokens.reshape(-1), targets * _TOKENS + shown[numbers].ravel(), shares)
        np.add.at(deletion_sums, targets, skipped[numbers].astype(np.float32).ravel() * shares)

    sizes = (np.bincount(nearest, weights, count) + 1 + 1e-6 * (not multimer)).astype(np.float32)
    out[..., _PROFILE] = tokens / sizes[:, None, None]
    out[..., _DELETION_MEAN] = _squash(deletion_sums.reshape(count, length) / sizes[:, None])


def _chunks(rows: int, columns: int) -> list[slice]:
    step = max(1, _CHUNK_CELLS // columns)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _squash(deletions: np.ndarray) -> np.ndarray:
    """Counts from 0 up -> values from 0 to 1."""
    return np.arctan(deletions / 3) * (2 / np.pi)
