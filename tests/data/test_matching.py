from dataclasses import replace

import numpy as np
import pytest

from foldspeed.data.matching import lay_same_protein


def only(chain, kept):
    """As a file with no SEQRES has it."""
    sequence = "".join(chain.sequence[place] for place in kept)
    return replace(chain, sequence=sequence, positions=chain.positions[kept], mask=chain.mask[kept])


@pytest.mark.parametrize("kept", [np.r_[5:100], np.r_[:30, 31:108], np.r_[3:20, 28:60, 70:104], np.r_[40:70]])
def test_a_chain_with_residues_missing_is_laid_on_the_query(cytochrome, kept):
    laid = lay_same_protein(only(cytochrome, kept), cytochrome.sequence)
    assert laid.sequence == cytochrome.sequence
    np.testing.assert_array_equal(np.flatnonzero(laid.mask.any(axis=1)), kept)
    np.testing.assert_array_equal(laid.positions[kept], cytochrome.positions[kept])


def test_a_query_may_lack_a_tag_and_an_unresolved_loop(cytochrome):
    mask, kept = cytochrome.mask.copy(), np.r_[8:40, 47:108]
    mask[40:47] = 0
    laid = lay_same_protein(replace(cytochrome, mask=mask), only(cytochrome, kept).sequence)
    np.testing.assert_array_equal(laid.positions, cytochrome.positions[kept])


@pytest.mark.parametrize(
    "change",
    [
        lambda own: "W" + own[1:],
        lambda own: own[:50] + "W" + own[51:],
        lambda own: own[:-1] + "W",
        lambda own: own[:50] + "WW" + own[50:],
        lambda own: own[:50] + own[53:],
        lambda own: own[-25:] + "W" * 80,
        lambda own: own[30:40],
    ],
)
def test_mutants_and_chance_overlaps_do_not_match(cytochrome, change):
    assert lay_same_protein(cytochrome, change(cytochrome.sequence)) is None
