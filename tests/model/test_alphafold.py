"""What the oracle does not cover."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.data import read_structure
from foldspeed.features import pad, prediction_features, single_sequence, training_features
from foldspeed.model.loss.violations import _clashes_nearby, _clashes_of_all, violations
from foldspeed.nn.base import randomise
from foldspeed.ops import autocast, tiled
from foldspeed.ops.comparison import relative_errors
from foldspeed.protein.frames import Frames
from foldspeed.protein.tables import tables
from tests.support.errors import assert_within
from tests.support.models import CYTOCHROME, TEMPLATES, example, gradients, small_config

CONFIG = small_config()


@pytest.fixture
def model():
    return randomise(fs.AlphaFold(CONFIG))


@pytest.mark.parametrize("name", fs.config.PRESETS)
def test_presets_have_deepminds_sizes(name):
    count = sum(x.numel() for x in fs.AlphaFold.outline(fs.config.preset(name)).parameters())
    without_templates, pae = name.startswith(("model_3", "model_4", "model_5")), 128 * 64 + 64
    if name.startswith("tiny"):
        assert count < 1e6
    elif "multimer" in name:
        assert count == 93_223_705
    else:
        assert count == (92_907_930 if without_templates else 93_237_338) - pae * ("ptm" not in name)


def test_an_empty_extra_msa_adds_a_thousand_times_the_bias(model):
    batch, seen = prediction_features(single_sequence("MKTAYIAKQR"), CONFIG.features, recycles=0), []
    layer = model.extra_msa.stack.blocks[0].outer_product
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(layer.forward(*inputs[:2])))
    with torch.no_grad():
        assert model.eval()(batch)["atom_positions"].isfinite().all()
    assert_close(seen[0], (1000 * layer.output.bias).expand(10, 10, -1))


@pytest.mark.parametrize("templates", [0, 2])
def test_padding_changes_nothing(model, templates):
    batch = example(CONFIG) if templates else example(CONFIG, templates=())
    model = model.double().eval()
    padded = pad(batch, residues=17, clusters=7, extra_rows=9, templates=4)
    (total, plain), (padded_total, found) = gradients(model, batch), gradients(model, padded)
    assert_close(padded_total, total)
    assert_within(relative_errors(found, plain), 1e-7)
    assert plain["templates.output.weight"].any() == bool(templates)


def test_the_loss_does_not_change_when_the_truth_is_moved(model):
    (truth,) = read_structure(CYTOCHROME[0])
    motion = Frames.from_quaternion(torch.tensor([0.5, 0.5, -0.5, 0.5]), torch.tensor([90.0, -40.0, 7.0]))
    moved = replace(truth, positions=motion.apply(torch.from_numpy(truth.positions)).numpy() * truth.mask[..., None])
    batches = [training_features(chain, single_sequence(truth.sequence), CONFIG.features) for chain in (truth, moved)]
    out = model.eval()(batches[0])
    assert_close(*(fs.AlphaFoldLoss(CONFIG)(out, batch)[1] for batch in batches), rtol=1e-4, atol=0)


def test_the_true_structure_has_no_error_under_either_naming_and_few_violations(model):
    batch = example(small_config(crop=108), templates=(), recycles=0)
    out, floor = model(batch), 1e-4**0.5 / 10
    backbone = Frames.from_quaternion(*batch["backbone_affine_tensor"].split([4, 3], -1)).flat()[None]
    for name in ("gt", "alt_gt"):
        true = {
            "atom14_positions": batch[f"atom14_{name}_positions"],
            "group_frames": batch[f"rigidgroups_{name}_frames"],
        }
        terms = fs.AlphaFoldLoss(CONFIG)(out | true | {"backbone_frames": backbone}, batch)[1]
        assert [terms["backbone_fape"].item(), terms["sidechain_fape"].item()] == pytest.approx([floor] * 2, rel=1e-3)
    assert sum(violations(batch["atom14_gt_positions"], batch).values()) < 0.01


@pytest.mark.parametrize(("resolution", "trained"), [(2.0, True), (-1.0, True), (0.0, False), (3.5, False)])
def test_confidence_is_not_learnt_from_nmr_or_poor_structures(model, resolution, trained):
    _, found = gradients(model, example(CONFIG) | {"resolution": torch.tensor(resolution)})
    assert [bool(found[f"heads.{name}.weight"].any()) for name in ("plddt.5", "pae", "resolved")] == [trained] * 3


def test_no_gradient_is_lost_to_autocasts_cache_after_a_recycle(model):
    batch = example(CONFIG, recycles=1)
    with autocast(torch.bfloat16):
        out = model(batch)
        total, _ = fs.AlphaFoldLoss(CONFIG)(out, batch)
    total.backward()
    assert out["atom_positions"].dtype == total.dtype == torch.float32
    assert [name for name, x in model.named_parameters() if x.grad is None] == []
    assert model.inputs.msa.weight.grad.any() and model.recycling.distances.weight.grad.any()


def test_dropout_follows_the_batchs_seed_or_else_torchs(model):
    def pair(torch_seed, **seed):
        torch.manual_seed(torch_seed)
        return model({key: x for key, x in example(CONFIG).items() if key != "dropout_seed"} | seed)["pair"]

    one, two = torch.tensor(1), torch.tensor(2)
    assert torch.equal(pair(0, dropout_seed=one), pair(1, dropout_seed=one)) and torch.equal(pair(0), pair(0))
    assert not torch.equal(pair(0, dropout_seed=one), pair(0, dropout_seed=two)) and not torch.equal(pair(0), pair(1))


@pytest.mark.parametrize("sequence", ["M", "XX", "MXK"])
def test_the_shortest_chains_and_unknown_residues(model, sequence):
    with torch.no_grad():
        out = model.eval()(prediction_features(single_sequence(sequence), CONFIG.features))
    assert all(x.isfinite().all() for x in out.values()) and out["pae"].shape == (len(sequence),) * 2


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("tile", [1, 1500])
def test_bands_of_rows_change_nothing(model, backend, tile, monkeypatch):
    batch = example(CONFIG, recycles=2)
    model, before = fs.accelerate(model, backend).eval(), {key: x.clone() for key, x in batch.items()}
    whole = model(batch)
    monkeypatch.setattr(tiled, "CPU_TILE", tile)
    with torch.no_grad():
        banded, lean = model(batch), model(batch, logits=False)
    assert_within(relative_errors(banded, whole), 1e-4)
    assert whole.keys() - lean.keys() == {"pair", *(key for key in whole if key.endswith("_logits"))}
    assert all(torch.equal(x, banded[key]) for key, x in lean.items())
    assert all(torch.equal(x, before[key]) for key, x in batch.items())


def test_a_model_without_templates_refuses_them():
    with pytest.raises(ValueError, match="reads none"):
        fs.AlphaFold(replace(CONFIG, templates=None))(example(CONFIG))


@pytest.mark.parametrize("faults", [None, torch.arange(30 * 14) % 3])
def test_clashes_among_all_atoms_are_those_among_near_ones(faults):
    batch = example(small_config(crop=30), templates=(), recycles=0)
    atoms = (0.6 * batch["atom14_gt_positions"].double() + 0.1 * torch.randn(30, 14, 3)).requires_grad_()
    radii, found = tables("cpu", torch.float64).atom14_radius[batch["aatype"]], []
    for clashes in (_clashes_nearby, _clashes_of_all):
        total, shares = clashes(atoms, radii, batch, faults)
        found.append((total, shares, torch.autograd.grad(3 * total, atoms)))
    assert found[0][0] > 10
    assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_the_model_and_its_loss_compile_as_one_graph(model, compiler):
    torch.compiler.reset()
    batch, loss = example(CONFIG, templates=TEMPLATES[:1]), fs.AlphaFoldLoss(CONFIG)
    expected = gradients(fs.accelerate(copy.deepcopy(model), "reference").double(), batch)[1]
    torch.compile(lambda: loss(model(batch), batch)[0], fullgraph=True, backend=compiler)().backward()
    assert_within(relative_errors({name: x.grad for name, x in model.named_parameters()}, expected), 5e-3)
