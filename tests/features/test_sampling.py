from dataclasses import replace

import numpy as np
import pytest

from foldspeed.config import FeatureConfig
from foldspeed.features.sampling import sample_crop, sample_msa, surviving_rows
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import GAP, MASK, UNKNOWN


def assert_rate(events, rate):
    """Within four standard errors."""
    assert abs(np.mean(events) - rate) < 4 * np.sqrt(rate * (1 - rate) / np.size(events))


def test_masking_follows_the_recipe():
    # The query is unknown residues among gaps, so that each way to corrupt it leaves a different token.
    rows = np.full((200, 100_000), GAP, np.uint8)
    rows[0] = UNKNOWN
    sample = sample_msa(Alignment(rows, rows), FeatureConfig(clusters=1), np.random.default_rng(0))
    assert_rate(sample.bert_mask, 0.15)
    assert (sample.masked_msa[~sample.bert_mask] == UNKNOWN).all()
    hidden = sample.masked_msa[sample.bert_mask]
    assert_rate(hidden == MASK, 0.7)
    assert_rate(hidden == GAP, 0.1 * 199 / 200)
    assert_rate(hidden == UNKNOWN, 0.1 + 0.1 / 200)
    assert_rate(hidden < UNKNOWN, 0.1)
    for residue in range(20):
        assert_rate(hidden == residue, 0.1 / 20)


def test_replacements_come_from_their_own_column():
    rows = np.tile(np.array([GAP, UNKNOWN], np.uint8), (500, 5))
    sample = sample_msa(Alignment(rows, rows), FeatureConfig(clusters=500, mask_rate=1.0), np.random.default_rng(0))
    assert UNKNOWN not in sample.masked_msa[:, ::2]
    assert GAP not in sample.masked_msa[:, 1::2]


def test_rows_are_drawn_evenly_and_once_each(make_example):
    _, alignment = make_example(11, 4)
    rng = np.random.default_rng(0)
    samples = [sample_msa(alignment, FeatureConfig(clusters=4, extra_rows=5), rng) for _ in range(1000)]
    for sample in samples:
        assert sample.cluster_rows[0] == 0
        assert len({*sample.cluster_rows, *sample.extra_rows}) == 9
    for row in range(1, 11):
        assert_rate([row in sample.cluster_rows for sample in samples], 0.3)
        assert_rate([row in sample.extra_rows for sample in samples], 0.5)


def test_block_deletion_takes_five_runs_and_spares_the_query():
    rng = np.random.default_rng(0)
    draws = [surviving_rows(100, rng) for _ in range(2000)]
    assert all(kept[0] == 0 for kept in draws)
    assert min(gap for kept in draws for gap in np.diff(kept[1:]) if gap > 1) == 31
    assert_rate([60 in kept for kept in draws], 0.7**5)
    assert surviving_rows(3, rng).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("resolved", "starts"), [([0], [0]), ([9], [6]), ([1, 8], [0, 1, 5, 6]), ([], range(7))])
def test_crops_hold_a_resolved_residue_if_there_is_one(make_example, resolved, starts):
    chain, _ = make_example(1, 10)
    mask = np.zeros_like(chain.mask)
    mask[resolved] = 1
    rng = np.random.default_rng(0)
    windows = [sample_crop(replace(chain, mask=mask), 4, rng) for _ in range(200)]
    assert {(window.start, window.stop) for window in windows} == {(start, start + 4) for start in starts}
