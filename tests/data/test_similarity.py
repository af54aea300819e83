import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldspeed.data import similarity
from foldspeed.data.similarity import Words, clusters, identity
from foldspeed.protein.residues import decode
from tests.support.complexes import globins


def mutant(rng, residues, share):
    return np.where(rng.random(len(residues)) < share, rng.integers(20, size=len(residues)), residues)


def test_real_proteins(cytochrome):
    a, b = (x.sequence for x in globins("AB"))
    assert identity(a, a[10:]) == 1 and 0.25 < identity(a, b) < 0.4 and identity(a, cytochrome.sequence) < 0.25
    assert identity(a, b * 3 + a + cytochrome.sequence * 3) > 0.95
    assert identity(a, a[:15]) < 0.2  # A peptide ties nothing together.
    assert clusters([a, b, f"HHHHHH{a}", f"HHHHHH{cytochrome.sequence}", "GG"], 0.4) == [0, 1, 0, 3, 4]


@pytest.mark.parametrize("few", [0, 2000])
@settings(max_examples=5, derandomize=True, deadline=None)
@given(seed=st.integers(0, 999))
def test_planted_families_are_found_and_kept_apart(few, seed):
    rng = np.random.default_rng(seed)
    founders, families = rng.integers(20, size=(6, 150)), rng.integers(6, size=40).tolist()
    sequences = [decode(mutant(rng, founders[x], 0.2)[rng.integers(9) :]) for x in families]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(similarity, "_FEW", few)
        assert clusters(sequences, 0.4) == [families.index(x) for x in families]
    assert clusters(sequences, 0.95) == list(range(40))


def test_twins_are_found_in_a_family_too_large_to_look_through(monkeypatch):
    monkeypatch.setattr(similarity, "_MOST_HOLDERS", 8)
    founder = (rng := np.random.default_rng(0)).integers(20, size=120)
    members = [mutant(rng, founder, 0.12) for _ in range(40)]
    assert clusters([*map(decode, members), decode(mutant(rng, members[-1], 0.02))], 0.95)[-2:] == [39, 39]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(sequences=st.lists(st.text("AGX", max_size=12), max_size=6), query=st.text("AGX", max_size=12))
def test_shared_words_are_counted_as_sets_count_them(sequences, query):
    def words(x):
        return {x[i : i + 3] for i in range(len(x) - 2)}

    expected = {i: count for i, x in enumerate(sequences) if (count := len(words(x) & words(query)))}
    assert dict(zip(*Words(sequences, 3).sharing(query), strict=True)) == expected
