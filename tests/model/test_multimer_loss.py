import importlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.features import pad
from foldspeed.features.chains import joined
from foldspeed.model.loss.copies import with_nearest_copies
from foldspeed.nn.base import randomise
from foldspeed.protein.frames import Frames
from tests.support.complexes import batch_of, globins, moved
from tests.support.models import ALIGNMENTS, STRUCTURES, with_features

CONFIG = with_features("tiny_multimer", crop=999, clamp_rate=1.0, training_recycles=0, clusters=4)
CONFIG = replace(CONFIG, loss=replace(CONFIG.loss, violation=0.03))
# OpenFold's own functions give these for `real_case`. The last test runs them, where OpenFold is installed.
OPENFOLDS = {
    "backbone_fape": 0.956617,
    "interface_fape": 1.150552,
    "chain_centres": 0.015635,
    "sidechain_fape": 0.977411,
    "chi": 1.620475,
    "angle_norm": 0.283286,
    "violation": 32.644769,
    "distogram": 4.849941,
    "masked_msa": 3.023218,
    "plddt": 3.999701,
    "resolved": 0.603477,
    "pae": 4.5096,
}


def model():
    return randomise(fs.AlphaFold(CONFIG)).eval()


def real_case():
    """Four different globins, around one of their interfaces."""
    config = with_features(CONFIG, crop=60, spatial_crop_rate=1.0)
    batch = fs.load_example(STRUCTURES / "2gtl.cif.gz", ALIGNMENTS, config, seed=1, chain=[*"ABCD"])
    batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    batch["resolution"].fill_(2)  # Its own would turn three terms off.
    with torch.no_grad():
        return fs.accelerate(model().double(), "reference")(batch), batch


def test_the_loss_is_the_same_whichever_way_round_the_truth_has_its_copies():
    found, own = [], model()
    for ids in ("AEBFI", "EABFI", "IAFBE", "AIFBE"):
        batch = batch_of(globins(ids, slice(20, 29)), CONFIG)
        own.zero_grad()
        total, terms = fs.AlphaFoldLoss(CONFIG)(out := own(batch), batch)
        total.backward()
        found.append((total, terms, own.single.weight.grad))
    for other in found[1:]:
        assert_close(other, found[0], rtol=0, atol=0)
    as_given = fs.AlphaFoldLoss(CONFIG)(out, {key: x for key, x in batch.items() if not key.startswith("copy_")})
    assert as_given[1]["interface_fape"] != terms["interface_fape"]


@settings(max_examples=12, derandomize=True, deadline=None)
@given(first=st.permutations("AEI"), second=st.permutations("BFJ"), step=st.integers(0, 99), rate=st.integers(0, 1))
def test_a_right_prediction_finds_its_own_copies_in_or_out_of_the_crop(first, second, step, rate):
    batch = batch_of(globins("AEIBFJ"), with_features(CONFIG, crop=150, spatial_crop_rate=rate), step=step)
    other = joined(globins([*first, *second]))
    rows = batch["residue_index"] + torch.tensor([0, 151, 302, 453, 598, 743])[batch["asym_id"] - 1]
    found = with_nearest_copies(torch.from_numpy(moved(other, step, 1, 20).positions)[rows], batch)[
        "all_atom_positions"
    ]
    # The haemoglobin is symmetric, so another choice may be as right. Its distances are then the same.
    assert_close(
        *(torch.cdist(x[:, 1], x[:, 1]) for x in (found, torch.from_numpy(other.positions)[rows])), atol=1, rtol=0
    )


def test_padding_changes_no_term():
    batch, own = batch_of(globins("AEB", slice(8)), CONFIG), model()
    with torch.no_grad():
        plain, padded = (fs.AlphaFoldLoss(CONFIG)(own(x), x) for x in (batch, pad(batch, residues=30)))
    assert_close(padded, plain, rtol=1e-3, atol=1e-4)


def test_every_parameter_learns_from_a_lone_chain_too():
    batch, own = batch_of(globins("A", slice(8)), CONFIG), model().train()
    total, terms = fs.AlphaFoldLoss(CONFIG)(own(batch), batch)
    total.backward()
    assert terms["interface_fape"] == terms["chain_centres"] == 0
    assert all(x.grad.isfinite().all() for x in own.parameters())


def test_the_terms_are_openfolds():
    out, batch = real_case()
    assert len(batch["asym_id"].unique()) > 1 and min(OPENFOLDS.values()) > 0.01
    terms = {name: float(x) for name, x in fs.AlphaFoldLoss(CONFIG)(out, batch)[1].items()}
    assert terms == pytest.approx(OPENFOLDS, rel=1e-4)


def homogeneous(frames):
    rows = torch.cat([frames.rotation, frames.translation[..., None]], -1)
    return torch.cat([rows, torch.eye(4, dtype=rows.dtype)[3].expand_as(rows[..., :1, :])], -2)


@pytest.mark.hosts
def test_those_are_the_figures_of_openfold():
    pytest.importorskip("openfold")
    names = ("utils.loss", "data.data_transforms", "config")
    loss, transforms, configs = (importlib.import_module(f"openfold.{name}") for name in names)
    own, (out, ours) = configs.model_config("model_1_multimer_v3", train=True).loss, real_case()
    keys = ("aatype", "all_atom_positions", "all_atom_mask", "asym_id", "residue_index", "seq_mask", "resolution")
    batch = {key: ours[key].clone() for key in keys} | {key: ours[key][-1] for key in ("true_msa", "bert_mask")}
    steps = ["make_atom14_masks", "make_atom14_positions", "atom37_to_frames", "get_backbone_frames"]
    for step in (*(getattr(transforms, x) for x in steps), transforms.atom37_to_torsion_angles("")):
        batch = step(batch)
    batch = transforms.get_chi_angles(transforms.make_pseudo_beta("")(batch))
    atoms, frames = out["atom14_positions"], homogeneous(Frames.from_flat(out["backbone_frames"]))
    batch |= loss.compute_renamed_ground_truth(batch, atoms)
    together, predicted = (batch["asym_id"][:, None] == batch["asym_id"]).double(), out["atom_positions"]
    groups = homogeneous(Frames.from_flat(out["group_frames"]))

    def chi(weight):
        weights = {"chi_weight": weight, "angle_norm_weight": 1 - weight}
        return loss.supervised_chi_loss(
            out["angles"][:, None], out["raw_angles"][:, None], **{key: x[None] for key, x in batch.items()}, **weights
        )

    found = {
        "backbone_fape": loss.backbone_loss(traj=frames, pair_mask=together, **batch, **own.fape.intra_chain_backbone),
        "interface_fape": loss.backbone_loss(
            traj=frames, pair_mask=1 - together, **batch, **own.fape.interface_backbone
        ),
        "chain_centres": loss.chain_center_of_mass_loss(predicted, **batch, **own.chain_center_of_mass),
        "sidechain_fape": loss.sidechain_loss(groups[None], atoms[None], **batch, **own.fape.sidechain),
        "chi": chi(1),
        "angle_norm": chi(0),
        "violation": loss.violation_loss(
            loss.find_structural_violations(batch, atoms, **own.violation), **batch, **own.violation
        ),
        "distogram": loss.distogram_loss(out["distogram_logits"], **batch, **own.distogram),
        "masked_msa": loss.masked_msa_loss(out["masked_msa_logits"], **batch, **own.masked_msa),
        "plddt": loss.lddt_loss(out["plddt_logits"], predicted, **batch, **own.plddt_loss),
        "resolved": loss.experimentally_resolved_loss(out["resolved_logits"], **batch, **own.experimentally_resolved),
        "pae": loss.tm_loss(out["pae_logits"], frames[-1], **batch, **own.tm),
    }
    assert {name: float(x) for name, x in found.items()} == pytest.approx(OPENFOLDS, abs=1e-6)
    weights = fs.config.preset("model_1_multimer_v3").loss
    theirs = own.fape.interface_backbone, own.chain_center_of_mass, own.violation, own.tm
    assert [weights.interface_fape, weights.chain_centres, weights.violation, weights.pae] == [x.weight for x in theirs]
