import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.testing import assert_close

from foldspeed.config import FeatureConfig
from foldspeed.features import msa
from foldspeed.features.sampling import sample_msa
from foldspeed.protein.residues import GAP, MASK, UNKNOWN


def draw(alignment, passes=2, **sizes):
    rng = np.random.default_rng(0)
    return [sample_msa(alignment, FeatureConfig(**sizes), rng) for _ in range(passes)]


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    arrays(np.uint8, (4, 6), elements=st.sampled_from([0, 1, UNKNOWN, GAP, MASK])),
    arrays(np.uint8, (5, 6), elements=st.sampled_from([0, 1, UNKNOWN, GAP])),
)
def test_a_row_joins_the_first_centre_that_shares_most_residues(centres, rows):
    shared = [[sum(a == b != GAP for a, b in zip(row, centre, strict=True)) for centre in centres] for row in rows]
    assert msa.nearest_centres(centres, rows).tolist() == [counts.index(max(counts)) for counts in shared]


def test_chunks_change_nothing(make_example, monkeypatch):
    _, alignment = make_example(90, 20)
    samples = draw(alignment, clusters=7, extra_rows=9)
    whole = msa.msa_features(alignment, samples)
    monkeypatch.setattr(msa, "_CHUNK_CELLS", 130)
    assert_close(msa.msa_features(alignment, samples), whole, atol=0, rtol=0)


def test_rows_are_clustered_before_they_are_cropped(make_example):
    _, alignment = make_example(60, 30)
    samples = draw(alignment, clusters=7, extra_rows=9)
    cut = {key: x[:, :, 4:15] for key, x in msa.msa_features(alignment, samples).items()}
    assert_close(msa.msa_features(alignment, samples, slice(4, 15)), cut, atol=1e-7, rtol=0)


def test_memory_is_a_few_bytes_for_each_cell_of_the_alignment(make_example):
    _, alignment = make_example(40_000, 100)
    samples = draw(alignment, passes=1, clusters=16, extra_rows=16)
    tracemalloc.start()
    try:
        msa.msa_features(alignment, samples)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * alignment.rows.size  # One-hot rows would take 92.
