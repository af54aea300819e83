"""Random substitutions in the query, so that a model trained on few proteins cannot learn their letters by heart."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from foldspeed.features.complexes import Evidence
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ALPHABET, ATOMS, UNKNOWN, decode, encode

_BACKBONE, _BETA = np.isin(ATOMS, ("N", "CA", "C", "O")), np.isin(ATOMS, "CB")


def mutated(
    truth: Sequence[Chain], evidence: Callable[[str], Evidence], most: float, rng: np.random.Generator
) -> tuple[list[Chain], Callable[[str], Evidence]]:
    """Up to the share `most` of each protein's residues change, alike in all its copies. They keep their backbone."""
    rate, new = rng.uniform(0, most), dict[str, str]()
    for sequence in dict.fromkeys(x.sequence for x in truth):
        others, old = rng.integers(UNKNOWN, size=len(sequence)), encode(sequence)
        changed = decode(np.where(rng.random(len(old)) < rate, others, old))
        new[sequence] = sequence if changed in new.values() or any(changed == x.sequence for x in truth) else changed

    def of_mutant(sequence: str) -> Evidence:
        own = evidence(next(x for x in new if new[x] == sequence))
        paired, with_species = (x and _with_query(x, sequence) for x in (own.paired, own.with_species))
        return Evidence(_with_query(own.alignment, sequence), paired, with_species, own.templates)

    return [_with_sequence(x, new[x.sequence]) for x in truth], of_mutant


def _with_sequence(chain: Chain, sequence: str) -> Chain:
    residues = encode(sequence)[:, None]
    kept = (residues == encode(chain.sequence)[:, None]) | _BACKBONE | (_BETA & (residues != ALPHABET.index("G")))
    return replace(chain, sequence=sequence, positions=chain.positions * kept[..., None], mask=chain.mask * kept)


def _with_query(alignment: Alignment, sequence: str) -> Alignment:
    return replace(alignment, rows=np.concatenate([encode(sequence)[None], alignment.rows[1:]]))
