"""Finding related sequences among many, in time that grows with their number and not with its square."""

import logging
import re
from collections.abc import Iterable, Sequence

import gemmi
import numpy as np

from foldspeed.data.pairwise import blosum62
from foldspeed.protein.residues import ALPHABET, THREE_LETTERS, encode

log = logging.getLogger(__name__)

_MOST_HOLDERS = 100  # Of one word, that a search for neighbours looks at.
_TRIES = 5
_DOMAIN = 50  # Residues, at least.
_SCORING, _CHANCE = gemmi.AlignmentScoring("b"), 45
_FEW = 2000  # Sequences. Among so few, even four letters in common are a sign.


class Words:
    """Sequences by the short words in them."""

    def __init__(self, sequences: Iterable[str], length: int | None = None) -> None:
        self.sequences = list(sequences)
        self.length = length or (4 if len(self.sequences) <= _FEW else 5)
        words = [self.of(x) for x in self.sequences]
        owners = np.repeat(np.arange(len(words), dtype=np.int32), [len(x) for x in words])
        self._words = np.concatenate([np.empty(0, np.int32), *words])
        order = self._words.argsort(kind="stable")
        self._words, self._owners = self._words[order], owners[order]

    def of(self, sequence: str) -> np.ndarray:
        """Its distinct words, as numbers."""
        if len(sequence) < self.length:
            return np.empty(0, np.int32)
        weights = len(ALPHABET) ** np.arange(self.length, dtype=np.int32)
        return np.unique(np.correlate(encode(sequence).astype(np.int32), weights))

    def sharing(self, sequence: str, most: int | None = None, only_rare: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """-> the numbers of the sequences that have words in common with it, the most first, and how many each has.

        A word counts for the first `most` that hold it; with `only_rare`, for none if there are more.
        """
        words = self.of(sequence)
        starts = self._words.searchsorted(words)
        counts = self._words.searchsorted(words, "right") - starts
        if most:
            counts = np.where(counts > most, 0 if only_rare else most, counts)
        places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        numbers, shared = np.unique(self._owners[places], return_counts=True)
        order = np.argsort(-shared, kind="stable")
        return numbers[order], shared[order]

    def neighbours(self, sequence: str) -> tuple[np.ndarray, np.ndarray]:
        """Two rankings. Rare words find the nearest in a large family, and common ones the family itself."""
        return self.sharing(sequence, _MOST_HOLDERS, True)[0], self.sharing(sequence, _MOST_HOLDERS)[0]


def identity(first: str, second: str) -> float:
    """Equal residues in an alignment by BLOSUM62, over the shorter's length or half the longer's, whichever is more.

    Only its best stretch counts, and only if that scores more than chance does. A domain that is found nearly whole in
    a far longer chain counts by its own length.
    """
    scores, are_equal = _columns(first, second)
    (shorter, longer), best = sorted((len(first), len(second))), _best_stretch(scores)
    if scores[best].sum() < min(_CHANCE, 3 * shorter):
        return 0.0
    matches = int((are_equal[best] == 1).sum())
    return matches / (shorter if matches >= max(0.9 * shorter, _DOMAIN) else max(shorter, longer / 2))


def are_nearly_one(first: str, second: str, least: float) -> bool:
    """Whether they are so identical over half of the shorter, whatever their tags and whatever either lacks."""
    are_equal = _columns(first, second)[1]
    common = are_equal[_best_stretch(np.select([are_equal == 1, are_equal == 0], [1, -3], -1))]
    matches, mismatches = int((common == 1).sum()), int((common == 0).sum())
    return matches >= min(len(first), len(second)) / 2 and matches >= least * (matches + mismatches)


def _columns(first: str, second: str) -> tuple[np.ndarray, np.ndarray]:
    """-> the score of each, and whether its residues are equal. A whole gap is one column, and has -1 for that.

    gemmi's aligner is fast, but it spreads a short chain over a long one, which can reach 35% identity by that.
    """
    names, others = ([THREE_LETTERS[letter] for letter in x] for x in (first, second))
    runs = re.findall(r"(\d+)(\D)", gemmi.align_string_sequences(names, others, [], _SCORING).cigar_str())
    ours, theirs, i, j, parts = encode(first), encode(second), 0, 0, []
    for count, kind in ((int(count), kind) for count, kind in runs):
        a, b = ours[i : i + count], theirs[j : j + count]
        parts.append([blosum62()[a, b], a == b] if kind == "M" else [[_SCORING.gapo + _SCORING.gape * count], [-1]])
        i, j = i + count * (kind != "D"), j + count * (kind != "I")
    scores, are_equal = np.concatenate(parts, axis=1)
    return scores, are_equal


def _best_stretch(scores: np.ndarray) -> slice:
    sums = np.concatenate([[0], scores.cumsum()])
    end = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[: end + 1].argmin()), end)


def clusters(sequences: Sequence[str], least_identity: float) -> list[int]:
    """For each, the number of the first in its cluster. Any two that are found so alike are in one (single linkage).

    Each is aligned with the few that share most words with it and are not yet in its cluster.
    """
    if len(sequences) > _FEW:
        log.info(f"Clustering {len(sequences):,} sequences. The result is kept until they change.")
    words, roots = Words(sequences), Roots(len(sequences))
    for number, sequence in enumerate(sequences if least_identity < 1 else ()):
        tried = set[int]()
        for ranking in words.neighbours(sequence):
            misses = 0
            for other in ranking[: 4 * _MOST_HOLDERS].tolist():
                if misses == _TRIES:
                    break
                if roots.of(other) != roots.of(number):
                    if other not in tried and identity(sequence, sequences[other]) >= least_identity:
                        roots.join(number, other)
                    else:
                        misses += 1
                    tried.add(other)
    return [roots.of(number) for number in range(len(sequences))]


class Roots:
    """Disjoint sets of the numbers below `count`. Each is known by its least."""

    def __init__(self, count: int) -> None:
        self._above = list(range(count))

    def of(self, number: int) -> int:
        above = self._above
        while above[number] != number:
            above[number] = above[above[number]]
            number = above[number]
        return number

    def join(self, first: int, second: int) -> None:
        least, other = sorted((self.of(first), self.of(second)))
        self._above[other] = least
