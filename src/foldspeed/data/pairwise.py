"""Aligning two sequences, with free end gaps.

gemmi's aligner charges for overhangs, which smears a domain over a longer chain, and it cannot forbid a gap.
"""

from functools import cache

import gemmi
import numpy as np

from foldspeed.protein.residues import GAP, THREE_LETTERS, UNKNOWN, encode

FORBIDDEN = -np.inf
_PAIRED, _SKIPPED_FIRST, _SKIPPED_SECOND = range(3)


def align(
    first: str,
    second: str,
    scores: np.ndarray,
    skip_first: np.ndarray | float,
    skip_second: np.ndarray | float,
    extend: float = 0.0,
) -> tuple[float, np.ndarray]:
    """Gotoh's algorithm: the best score, and for each residue of `first` its place in `second`, or -1.

    `scores` is [21, 21]. The gap scores are one number, or one per residue of `first`: `skip_first[i]` opens a run of
    its unpaired residues at i, which may go on only where it could open, and `skip_second[i]` opens a run of the other
    sequence's after i. Each residue of a run adds `extend`. Two runs never touch, as that would hide a substitution.
    """
    n, m = len(first), len(second)
    skip_first, skip_second = np.broadcast_to(skip_first, n), np.broadcast_to(skip_second, n)
    profile, ramp = scores[:, encode(second)], extend * np.arange(m)
    best_state = np.empty((n, m), np.uint8)
    opened = np.zeros((2, n, m), bool)  # Whether the run of each kind that ends here also begins here.
    paired = down = best = np.full(m, FORBIDDEN)
    score, end = FORBIDDEN, (-1, -1)
    for i, residue in enumerate(encode(first)):
        opening = paired + skip_first[i]
        opened[0, i] = opening >= down
        down = np.maximum(opening, down) + (extend if skip_first[i] > FORBIDDEN else FORBIDDEN)
        paired = profile[residue] + (np.append(0.0, best[:-1]) if i else 0.0)
        peak = np.maximum.accumulate(paired - ramp)
        opened[1, i, 1:] = (paired - ramp == peak)[:-1]
        across = np.append(FORBIDDEN, peak[:-1]) + ramp + skip_second[i]
        states = np.stack([paired, down, across])
        best, best_state[i] = states.max(axis=0), states.argmax(axis=0)
        j = int(paired.argmax()) if i == n - 1 else m - 1
        if paired[j] > score:
            score, end = float(paired[j]), (i, j)

    places, (i, j), state = np.full(n, -1), end, _PAIRED
    while i >= 0 and j >= 0:
        if state == _PAIRED:
            places[i] = j
            i, j = i - 1, j - 1
            state = int(best_state[i, j])
        elif state == _SKIPPED_FIRST:
            i, state = i - 1, _PAIRED if opened[0, i, j] else state
        else:
            j, state = j - 1, _PAIRED if opened[1, i, j] else state
    return score, places


def identity_scores(mismatch: float) -> np.ndarray:
    """1 for equal residues. An unknown residue pairs with any, for nothing."""
    scores = np.where(np.eye(GAP, dtype=bool), 1.0, mismatch)
    scores[UNKNOWN, :] = scores[:, UNKNOWN] = 0.0
    return scores


@cache
def blosum62() -> np.ndarray:
    """gemmi holds the matrix, but shows it only as the score of an alignment."""
    scoring, names = gemmi.AlignmentScoring("b"), THREE_LETTERS.values()
    scores = np.array(
        [[gemmi.align_string_sequences([a], [b], [], scoring).score for b in names] for a in names], float
    )
    scores[UNKNOWN, :] = scores[:, UNKNOWN] = -1.0
    return scores
