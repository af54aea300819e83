import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foldspeed as fs
from foldspeed.data import read_alignment
from foldspeed.features import Evidence
from foldspeed.features.chains import joined
from foldspeed.features.mutation import mutated
from foldspeed.features.sampling import sample_complex_crop
from foldspeed.protein.residues import GAP, encode
from tests.support.complexes import globins, moved
from tests.support.models import ALIGNMENTS, STRUCTURES, with_features

SEEDED = settings(max_examples=25, derandomize=True, deadline=None)


def chains_of(crop, chains):
    return np.repeat(np.arange(len(chains)), [len(x.sequence) for x in chains])[crop]


@SEEDED
@given(size=st.integers(1, 700), seed=st.integers(0, 999))
def test_a_contiguous_crop_fills_its_size_with_one_stretch_of_each_chain(size, seed):
    crop = sample_complex_crop(chains := globins("ABCD"), size, 0, np.random.default_rng(seed))
    assert len(crop) == len({*crop}) == min(size, 589) and (np.diff(crop) > 0).all()
    assert (np.diff(crop)[np.diff(chains_of(crop, chains)) == 0] == 1).all()


@SEEDED
@given(seed=st.integers(0, 999))
def test_a_spatial_crop_is_a_ball_around_an_interface(seed):
    crop = sample_complex_crop(chains := globins("ABCD"), 50, 1, np.random.default_rng(seed))
    points = joined(chains).positions[:, 1]
    nearest = np.sort(np.linalg.norm(points[crop, None] - points, axis=-1).argsort()[:, :50])
    assert len({*chains_of(crop, chains)}) > 1 and (nearest == crop).all(1).any()


def test_chains_that_do_not_touch_get_a_contiguous_crop():
    crop = sample_complex_crop([*globins("A"), moved(*globins("B"), 0, 0, 200)], 200, 1, np.random.default_rng(0))
    assert len(crop) == 200 and (np.diff(crop) > 1).sum() <= 1


@pytest.mark.parametrize("rate", [0, 1])
def test_every_feature_is_of_the_residue_that_its_numbers_name(rate):
    config = with_features("tiny_multimer", crop=40, clusters=30, spatial_crop_rate=rate)
    with pytest.warns(UserWarning, match="chain [MNO]: left out"):
        batch = fs.load_example(STRUCTURES / "2gtl.cif.gz", ALIGNMENTS, config, seed=2)
    chains, rows = globins("ABCDEFGHIJKL"), [read_alignment(ALIGNMENTS / f"2gtl_{x}.a3m").rows for x in "ABCD"]
    for i, (chain, place) in enumerate(
        zip((batch["asym_id"] - 1).tolist(), batch["residue_index"].tolist(), strict=True)
    ):
        assert (batch["entity_id"][i], batch["sym_id"][i]) == (chain % 4 + 1, chain // 4 + 1)
        assert batch["aatype"][i] == batch["true_msa"][0, 0, i] == rows[chain % 4][0, place]
        assert {*batch["true_msa"][0, :, i].tolist()} <= {GAP, *rows[chain % 4][:, place]}
        np.testing.assert_array_equal(batch["all_atom_positions"][i], chains[chain].positions[place])
        np.testing.assert_array_equal(
            batch["copy_positions"][:, i], [x.positions[place] for x in chains[chain % 4 :: 4]]
        )
    for protein in batch["entity_id"].unique():
        truth, asked = (batch[key][:, :, batch["entity_id"] == protein] for key in ("true_msa", "bert_mask"))
        assert asked[(truth == GAP).all(-1)].mean().nan_to_num() < 0.05 < asked[(truth != GAP).any(-1)].mean()


def test_the_rows_that_a_complexs_alignment_pairs_stay_paired(tmp_path):
    a, b = (x.sequence for x in globins("AB"))
    (tmp_path / "ab.a3m").write_text(f"#145,151 1,1\n>q\n{b}{a}\n>hit\nW{b[1:]}C{a[1:]}\n")
    config = with_features("tiny_multimer", crop=999)
    batch = fs.load_example(STRUCTURES / "2gtl.cif.gz", tmp_path / "ab.a3m", config, chain=["A", "B"])
    assert torch.equal(batch["true_msa"][0, 1:, [0, 151]], torch.tensor([[4, 17]]))


def test_mutations_are_alike_in_all_copies_and_keep_the_backbone_and_the_hits():
    chains, own = globins("AE"), read_alignment(ALIGNMENTS / "2gtl_A.a3m")
    (a, e), evidence = mutated(chains, {chains[0].sequence: Evidence(own)}.get, 1, np.random.default_rng(0))
    changed = encode(a.sequence) != encode(chains[0].sequence)
    assert a.sequence == e.sequence and 0.3 < changed.mean() < 0.9
    np.testing.assert_array_equal(evidence(a.sequence).alignment.rows, [encode(a.sequence), *own.rows[1:]])
    np.testing.assert_array_equal(a.positions[~changed], chains[0].positions[~changed])
    np.testing.assert_array_equal(a.positions[:, :3], chains[0].positions[:, :3])
    assert not a.mask[changed, 5:].any() and not a.mask[encode(a.sequence) == encode("G"), 3].any()
