import pytest
import torch

from foldspeed.config import FeatureConfig
from foldspeed.features import pad, training_features

CONFIG = FeatureConfig(clusters=5, extra_rows=6, block_deletion=False)


def test_padding_adds_only_zeros_and_gives_fixed_shapes(make_example):
    chain, alignment = make_example(20, 9)
    batch = training_features(chain, alignment, CONFIG, recycles=1)
    padded = pad(batch, residues=16, clusters=8, extra_rows=10, templates=2)

    chain, alignment = make_example(20, 16)
    config = FeatureConfig(clusters=8, extra_rows=10, block_deletion=False)
    full = training_features(chain, alignment, config, templates=[chain, chain], recycles=1)
    assert {key: (x.shape, x.dtype) for key, x in padded.items()} == {k: (x.shape, x.dtype) for k, x in full.items()}
    for key, x in batch.items():
        assert torch.equal(padded[key][tuple(map(slice, x.shape))], x)
        assert padded[key].count_nonzero() == x.count_nonzero()
    assert not any(padded[key].any() for key in padded.keys() - batch.keys())
    assert "template_mask" not in batch


def test_padding_never_cuts_or_guesses(make_example):
    batch = training_features(*make_example(20, 9), CONFIG)
    with pytest.raises(ValueError, match="to 4 clusters: the batch already has 5"):
        pad(batch, clusters=4)
    with pytest.raises(ValueError, match="'weights'"):
        pad(batch | {"weights": torch.ones(9)}, residues=12)
