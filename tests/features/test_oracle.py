"""Our features and labels against those of DeepMind's own featuriser."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from foldspeed.config import FeatureConfig
from foldspeed.data.a3m import parse_alignment
from foldspeed.features import PER_PASS, MSASample, complex_features, pad, prediction_features, training_features
from foldspeed.features.chains import side_by_side, template_features
from foldspeed.features.msa import msa_features
from foldspeed.features.pairing import merge, pair_by_species
from foldspeed.protein.records import Alignment, Chain

CASES = Path(__file__).parents[1] / "assets/oracle/cases"


def read(name, prefix):
    with np.load(CASES / f"{name}.npz") as case:
        return {key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)}


def read_tensors(name, prefix):
    tensors = {key: torch.from_numpy(array) for key, array in read(name, prefix).items()}
    return {key: x if x.is_floating_point() else x.long() for key, x in tensors.items()}


def read_inputs(name):
    raw = read(name, "raw/")
    parts = (raw.get(f"chain0/template_{part}", []) for part in ("sequences", "positions", "mask"))
    templates = [Chain(str(sequence), *atoms) for sequence, *atoms in zip(*parts, strict=True)]
    return Alignment(raw["msa"].astype(np.uint8), raw["deletion_matrix"].astype(np.int32)), templates


def read_samples(name, length):
    drawn = read(name, "sample/")
    parts = (drawn[key] for key in ("cluster_rows", "extra_rows", "masked_msa", "bert_mask"))
    return [
        MSASample(rows[rows >= 0], extra[extra >= 0], masked[rows >= 0, :length], hidden[rows >= 0, :length] > 0)
        for rows, extra, masked, hidden in zip(*parts, strict=True)
    ]


@pytest.mark.parametrize("name", ["monomer_templates", "monomer_padded", "monomer_losses"])
def test_features_are_deepminds_given_the_same_choices(name):
    alignment, templates = read_inputs(name)
    meta = json.loads(str(read(name, "meta")[""]))
    config = FeatureConfig(clusters=meta["clusters"], extra_rows=meta["extra"], recycles=meta["recycles"])
    own = prediction_features(alignment, config, templates=templates)
    replayed = msa_features(alignment, read_samples(name, alignment.rows.shape[1]))
    assert {key: own[key].shape for key in PER_PASS} == {key: x.shape for key, x in replayed.items()}

    sizes = meta.get("pad_to", {})
    batch = pad(
        own | replayed,
        residues=sizes.get("residues"),
        clusters=sizes.get("clusters"),
        extra_rows=sizes.get("extra"),
        templates=4 if templates else None,
    )
    assert_close(batch, read_tensors(name, "feat/"), atol=3e-7, rtol=0)


def test_pairing_and_the_multimers_features_are_deepminds():
    raw, order = read("multimer", "raw/"), (0, 1, 1)
    own = [parse_alignment("", str(raw[f"chain{i}/a3m"])) for i in range(2)]
    merged, known = merge(own, pair_by_species(own, order), order)
    for ours, key in ((merged.rows, "msa"), (merged.deletions, "deletion_matrix"), (known, "bert_mask")):
        np.testing.assert_array_equal(ours, raw[key][raw["msa_mask"].any(1)], key)

    parts = [[raw[f"chain{i}/template_{part}"] for part in ("sequences", "positions", "mask")] for i in order]
    templates = [[Chain(str(sequence), *atoms) for sequence, *atoms in zip(*x, strict=True)] for x in parts]
    batch = complex_features([34, 11], order, merged.rows[0], True)
    batch |= template_features(side_by_side(templates, [34, 11, 11], 4, "A"))
    samples = [  # Theirs also list the rows of padding.
        MSASample(x.cluster_rows, x.extra_rows[x.extra_rows < len(known)], x.masked_msa, x.bert_mask)
        for x in read_samples("multimer", 56)
    ]
    batch = pad(batch | msa_features(merged, samples, multimer=True), extra_rows=88)
    expected = read_tensors("multimer", "feat/")
    assert_close({key: batch[key] for key in expected}, expected, atol=3e-7, rtol=0)


def test_labels_are_deepminds():
    name = "monomer_losses"
    given, expected = read(name, "label/"), read_tensors(name, "label/")
    sequence = str(read(name, "raw/chain0/")["sequence"])
    truth = Chain(sequence, given["all_atom_positions"], given["all_atom_mask"], resolution=float(given["resolution"]))
    alignment, templates = read_inputs(name)
    batch = training_features(truth, alignment, FeatureConfig(clamp_rate=1.0), templates=templates)
    assert batch.keys() == expected.keys() | read(name, "feat/").keys()

    # A quaternion's sign is free, and an unresolved residue's is whatever an eigensolver makes of a zero matrix.
    ours, theirs = batch["backbone_affine_tensor"][:, :4], expected["backbone_affine_tensor"][:, :4]
    theirs *= (ours * theirs).sum(-1, keepdim=True).sign()
    theirs[expected["backbone_affine_mask"] == 0] = torch.tensor([1.0, 0, 0, 0])
    assert_close({key: batch[key] for key in expected}, expected, atol=1e-5, rtol=0)
