import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldspeed.data.examples import Example, Member
from foldspeed.data.index import Index
from foldspeed.protein.residues import decode
from foldspeed.train.selection import select
from foldspeed.train.settings import DatasetSettings, Run, ValidationSettings


def example(*proteins, length=80, least_plddt=None):
    """Each protein is a family and a variant, which differs in one residue."""
    sequences = [
        decode([variant, *np.random.default_rng(family).integers(20, size=length - 1)]) for family, variant in proteins
    ]
    return Example(str(proteins), "", tuple(Member("A", x, x, None) for x in sequences), None, least_plddt)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    complexes=st.lists(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 2)), min_size=1, max_size=2), max_size=12),
    fraction=st.floats(0.01, 1),
)
def test_no_family_is_on_both_sides_and_neither_is_empty(complexes, fraction):
    complexes = [*complexes, [(98, 0)], [(99, 0)]]
    found = select([example(*x) for x in complexes], Run(validation=ValidationSettings(fraction, examples=3)), Index())
    seen, held = (
        {family for i, x in enumerate(complexes) for family, _ in x if (i in found.training) == y}
        for y in (True, False)
    )
    assert seen and held and not seen & held
    assert 1 <= len(found.scored) <= 3 and not {*found.scored} & {*found.training}


@pytest.mark.parametrize(("families", "held"), [(9, 0), (10, 1), (39, 3)])
def test_unasked_a_tenth_of_the_clusters_is_held_out(families, held):
    assert len(select([example((x, 0)) for x in range(families)], Run(), Index()).scored) == held


def test_what_was_trained_on_is_never_held_out():
    examples = [example((x, 0)) for x in range(10)]
    assert select(examples, Run(), Index(), {x.name: "training" for x in examples[1:]}).scored == [0]
    assert select(examples, Run(), Index(), {x.name: "training" for x in examples}).scored == []
    assert [select(examples, Run(), Index(), {x.name: "held out"}).scored for x in examples[:2]] == [[0], [1]]


def test_a_cluster_counts_once_and_a_long_chain_up_to_twice():
    examples = [
        *(example((0, x)) for x in range(4)),
        example((1, 0)),
        example((2, 0), length=384),
        example((3, 0), length=600),
    ]
    weights = select(examples, Run(), Index()).weights
    assert weights / weights[4] == pytest.approx([0.25, 0.25, 0.25, 0.25, 1, 1.5, 2])


def test_predictions_get_their_share():
    examples = [example((0, 0)), example((1, 0)), example((2, 0), least_plddt=50)]
    assert select(examples, Run(dataset=DatasetSettings(predicted_share=0.75)), Index()).weights == pytest.approx(
        [0.125, 0.125, 0.75]
    )
