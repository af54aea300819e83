import copy
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from foldspeed.config import FeatureConfig
from foldspeed.errors import SettingError
from foldspeed.features import PER_PASS, prediction_features, single_sequence, training_features
from foldspeed.protein.records import Alignment

CONFIG = FeatureConfig(crop=12, clusters=5, extra_rows=6, templates=2, recycles=2, block_deletion=False)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(depth=st.integers(1, 14), length=st.integers(1, 20), templates=st.integers(0, 3), step=st.integers(0, 99))
def test_any_size_gives_a_sound_batch(make_example, depth, length, templates, step):
    chain, alignment = make_example(depth, length, step)
    batch = training_features(chain, alignment, CONFIG, templates=[chain] * templates, step=step, recycles=1)
    n, s, e = min(length, 12), min(depth, 5), min(max(depth - 5, 0), 6)
    assert batch["msa_feat"].shape == (2, s, n, 49)
    assert batch["extra_msa"].shape == (2, max(e, 1), n)
    assert batch["extra_msa_mask"].sum() == 2 * e * n
    assert len(batch.get("template_mask", ())) == min(templates, 2)
    assert any(key.startswith("template") for key in batch) == (templates > 0)
    for key, x in batch.items():
        assert x.dtype in (torch.float32, torch.int64), key
        assert x.isfinite().all(), key
        assert x.is_contiguous(), key
    assert_close(batch["msa_feat"][..., 25:48].sum(-1), batch["msa_mask"])

    # Everything is cut to the same window.
    window = batch["residue_index"].numpy()
    assert (np.diff(window) == 1).all()
    assert batch["aatype"].tolist() == batch["true_msa"][1, 0].tolist() == alignment.rows[0, window].tolist()
    assert np.array_equal(batch["all_atom_positions"], chain.positions[window])
    if templates:
        assert torch.equal(batch["template_pseudo_beta"][0], batch["pseudo_beta"])


def test_training_draws_come_from_the_seed_the_step_and_the_index(make_example):
    example, config = make_example(40, 60), replace(CONFIG, block_deletion=True)
    places = [{}, {"seed": 1}, {"step": 1}, {"index": 1}, {"step": 1, "index": 1}]
    batches = [training_features(*example, config, recycles=0, **place) for place in places]
    assert len({batch["msa_feat"].numpy().tobytes() for batch in batches}) == len(places)
    assert len({batch["residue_index"][0].item() for batch in batches}) > 1
    for place, batch in zip(places, batches, strict=True):
        assert_close(training_features(*example, config, recycles=0, **place), batch, atol=0, rtol=0)


def test_a_step_shares_its_recycles_and_its_clamping(make_example):
    example = make_example(1, 2)

    def shared(**place):
        batch = training_features(*example, CONFIG, **place)
        return len(batch["msa_feat"]) - 1, batch["use_clamped_fape"].item()

    draws = [shared(step=step) for step in range(300)]
    assert [shared(step=step, index=3) for step in range(30)] == draws[:30]
    assert [shared(step=step, recycles=5) for step in range(30)] == [(5, clamped) for _, clamped in draws[:30]]
    counts = Counter(recycles for recycles, _ in draws)
    assert counts == pytest.approx({0: 100, 1: 100, 2: 100}, abs=30)
    assert np.mean([clamped for _, clamped in draws]) == pytest.approx(0.9, abs=0.06)


def test_block_deletion_thins_the_alignment_only_in_training(make_example):
    chain, alignment = make_example(50, 8)
    config = replace(CONFIG, clusters=50, block_deletion=True)
    assert training_features(chain, alignment, config)["true_msa"].shape[1] < 50
    assert prediction_features(alignment, config)["true_msa"].shape[1] == 50


def test_prediction_resamples_each_pass_of_the_whole_query(make_example):
    _, alignment = make_example(40, 30)
    batch = prediction_features(alignment, CONFIG, seed=4)
    assert batch["true_msa"].shape == (3, 5, 30)
    for key in ("true_msa", "bert_mask", "extra_msa"):
        assert not torch.equal(batch[key][0], batch[key][1])
        assert not torch.equal(batch[key], prediction_features(alignment, CONFIG, seed=5)[key])
    first = {key: x[:1] if key in PER_PASS else x for key, x in batch.items()}
    assert_close(prediction_features(alignment, CONFIG, seed=4, recycles=0), first, atol=0, rtol=0)


@pytest.mark.parametrize(("resolution", "label"), [(None, -1), (0.0, 0), (2.5, 2.5)])
def test_resolution(make_example, resolution, label):
    chain, alignment = make_example(2, 3)
    assert training_features(replace(chain, resolution=resolution), alignment, CONFIG)["resolution"] == label


def test_a_batch_shares_no_memory_with_its_inputs_or_the_next_batch(make_example):
    chain, alignment = make_example(9, 7)
    batch = training_features(chain, alignment, CONFIG, templates=[chain])
    before = copy.deepcopy(batch)
    for x in batch.values():
        x.fill_(3)
    assert_close(training_features(chain, alignment, CONFIG, templates=[chain]), before, atol=0, rtol=0)


def test_inputs_that_do_not_fit_are_refused(make_example):
    (chain, alignment), (longer, _) = make_example(3, 7), make_example(3, 8)
    with pytest.raises(ValueError, match="The structure has 8 residues, but the alignment has 7"):
        training_features(longer, alignment, CONFIG)
    with pytest.raises(ValueError, match="Template 2 has 8 residues"):
        training_features(chain, alignment, CONFIG, templates=[chain, longer])
    with pytest.raises(ValueError, match="Template 1 has positions of shape"):
        prediction_features(alignment, CONFIG, templates=[replace(chain, mask=longer.mask)])
    with pytest.raises(ValueError, match="gap at position 2"):
        prediction_features(single_sequence("A-C"), CONFIG)
    with pytest.raises(ValueError, match="at least one row and one column"):
        prediction_features(single_sequence(""), CONFIG)
    with pytest.raises(ValueError, match="its deletions have"):
        prediction_features(Alignment(alignment.rows, alignment.deletions[1:]), CONFIG)
    with pytest.raises(ValueError, match="from 0 to 21"):
        prediction_features(Alignment(alignment.rows + 65, alignment.deletions), CONFIG)
    with pytest.raises(SettingError, match="recycles is -1"):
        prediction_features(alignment, CONFIG, recycles=-1)
    with pytest.raises(SettingError, match="clusters is 0"):
        prediction_features(alignment, replace(CONFIG, clusters=0))
