"""Each host's own blocks and models, before and after. `make test-hosts` installs those that pip can."""

import copy
import importlib
import pickle
from functools import cache, partial

import pytest
import torch
from torch.testing import assert_close

import foldspeed as fs
from benchmarks.host_blocks import blocks, inputs
from foldspeed.nn.base import randomise
from foldspeed.ops import autocast
from foldspeed.ops.comparison import relative_errors
from tests.support.errors import assert_no_worse_than_stock, assert_within

pytestmark = [pytest.mark.hosts, pytest.mark.filterwarnings("error:.*foldspeed")]

BLOCKS = blocks(shrink=4)
PAIR = {"triangle attention": 2, "triangle multiplication": 2}
MSA = PAIR | {"outer product mean": 1, "transition": 2}
AVERAGING, SINGLE = MSA | {"pair-weighted averaging": 1}, PAIR | {"attention with pair bias": 1, "transition": 2}
LAYERS = {
    **dict.fromkeys(("OpenFold", "OpenFold 3, Evoformer"), MSA | {"MSA attention": 2}),
    **dict.fromkeys(("OpenFold 3", "Boltz", "Protenix"), SINGLE),
    **dict.fromkeys(("OpenFold 3, MSA", "Boltz, MSA", "Protenix, MSA"), AVERAGING),
    "OpenFold, extra MSA": MSA | {"MSA attention": 1, "global attention": 1},
    "ESMFold": PAIR | {"pair bias": 1, "transition": 2},
    "ESMFold2": {"triangle multiplication": 2, "transition": 1},
    "ESMFold2, MSA": {kind: count for kind, count in AVERAGING.items() if kind != "triangle attention"},
}
EACH = pytest.mark.parametrize("name", BLOCKS)


@cache
def pair_of(name):
    pytest.importorskip(BLOCKS[name].package)
    theirs = randomise(BLOCKS[name].make())
    return theirs, fs.accelerate(copy.deepcopy(theirs))


def masked(name, seed):
    """The second sample is padded, but for Protenix, whose other layers would read the padding."""
    data, generator = inputs(BLOCKS[name], 2, 5, 19, seed), torch.Generator().manual_seed(seed)
    for key in ("msa_mask", "pair_mask"):
        data[key] = (torch.rand(data[key].shape, generator=generator) > 0.2).float()
    data["msa_mask"][:, 0] = 1
    if "Protenix" not in name:
        data["single_mask"][1, -3:] = data["msa_mask"][1, :, -3:] = 0
        data["pair_mask"] *= data["single_mask"][:, None] * data["single_mask"][:, :, None]
    return data


def results(name, module, seed=0, dtype=torch.float32, training=True, chunk=None, inplace=False, stored=None):
    """With dropout on in training. A gradient that is only rounding noise in float32 is given as zero."""
    block, data = BLOCKS[name], masked(name, seed)
    data = {key: x.bfloat16().to(stored or x.dtype) for key, x in data.items()}
    leaves = {key: data[key].requires_grad_(training) for key in block.widths}
    module.train(training).zero_grad()
    torch.manual_seed(seed)
    with torch.set_grad_enabled(training), autocast(dtype):
        out = block.call(module, data, chunk, inplace)
    out = {key: x * data[f"{key}_mask"][..., None] for key, x in out.items()}
    if not training:
        return out
    torch.autograd.backward(
        list(out.values()), [inputs(block, 2, 5, 19, seed + 99)[key].bfloat16().to(x) for key, x in out.items()]
    )
    gradients = {f"gradient of {key}": x.grad for key, x in (leaves | dict(module.named_parameters())).items()}
    floor = 1e-6 * max(x.abs().max() for x in gradients.values()) * (dtype == torch.float32)
    return {key: x.detach() for key, x in out.items()} | {
        key: x * (x.abs().max() > floor) for key, x in gradients.items()
    }


def assert_same(found, expected):
    errors = relative_errors(found, expected)
    assert_within(errors, {key: 5e-3 if key.startswith("gradient") else 1e-4 for key in errors})


@EACH
def test_every_layer_is_replaced(name):
    report = fs.inject.report(pair_of(name)[1])
    kinds = list(report.replaced.values())
    assert {kind: kinds.count(kind) for kind in kinds} == LAYERS[name]
    assert list(report.left) == (["seq_attention"] if name == "ESMFold" else [])


@EACH
@pytest.mark.parametrize(
    "switches",
    [{}, {"chunk": 4}, *({"training": False, "chunk": x, "inplace": y} for x in (None, 4) for y in (False, True))],
    ids=str,
)
def test_float32_is_the_same(name, switches):
    theirs, ours = pair_of(name)
    # Some hosts' chunks cannot be trained through, and ours ignore the switch.
    expected = results(name, theirs, **(switches if "training" in switches else {}))
    assert_same(results(name, ours, **switches), expected)


@EACH
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_bfloat16_is_no_worse(name, stored):
    theirs, ours = pair_of(name)
    in_half = partial(results, name, dtype=torch.bfloat16, stored=stored)
    assert_no_worse_than_stock(partial(in_half, ours), partial(in_half, theirs), partial(results, name, theirs))


@EACH
def test_it_can_be_pickled_and_undone(name):
    theirs, ours = pair_of(name)
    loaded = pickle.loads(pickle.dumps(ours))
    assert fs.inject.report(loaded) == fs.inject.report(ours)
    assert_close(results(name, loaded, training=False), results(name, ours, training=False), rtol=0, atol=0)
    assert [type(x) for x in fs.restore(loaded).modules()] == [type(x) for x in theirs.modules()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Boltz", "Boltz, MSA", "OpenFold 3, Evoformer", "ESMFold"])
def test_a_block_compiles_as_one_graph(name):
    theirs, ours = pair_of(name)
    (compiled := copy.deepcopy(ours)).compile(fullgraph=True, backend="aot_eager")
    assert_same(results(name, compiled), results(name, theirs))


def test_the_attention_of_diffusion_is_reported_as_left():
    pytest.importorskip("boltz")
    first, second = (importlib.import_module(f"boltz.model.layers.attention{x}").AttentionPairBias for x in ("", "v2"))
    model = torch.nn.ModuleList([first(8, 4, 2, initial_norm=False), second(8, 4, 2, compute_pair_bias=False)])
    assert ["diffusion" in x for x in fs.inject.report(model).left.values()] == [True, True]


def test_openfold_3_gets_the_bare_update_when_it_asks_for_cuequivariance():
    theirs, ours = (x.pair_stack.tri_mul_in for x in pair_of("OpenFold 3"))
    pair = masked("OpenFold 3", 0)["pair"]
    assert_close(ours(pair, inplace_safe=True, _add_with_inplace=True, use_cueq_triangle_kernels=True), theirs(pair))


@pytest.mark.parametrize("backend", ["native", "tiled", "reference"])
def test_a_batch_is_really_updated_in_place(backend):
    layer, pair = pair_of("OpenFold 3")[0].pair_stack.tri_mul_in, masked("OpenFold 3", 0)["pair"]
    with torch.no_grad():
        expected = pair + layer(pair)
        fs.accelerate(copy.deepcopy(layer), backend)(pair, inplace_safe=True, _add_with_inplace=True)
    assert_close(pair, expected)


def test_boltz_1s_attention_with_copies_and_a_cache():
    pytest.importorskip("boltz")
    theirs = randomise(importlib.import_module("boltz.model.layers.attention").AttentionPairBias(48, 16, 2))
    ours, arguments = (
        fs.accelerate(copy.deepcopy(theirs)),
        (torch.randn(6, 7, 48), torch.randn(2, 7, 7, 16), torch.ones(6, 7)),
    )
    assert_close(ours(*arguments, multiplicity=3), theirs(*arguments, multiplicity=3))
    with pytest.warns(UserWarning, match="called with model_cache"):
        ours(*arguments, 3, model_cache=(cache := {}))
    assert "z" in cache


def assert_whole_models_agree(theirs, predict):
    """`predict` gives coordinates. Dropout is on for the step, whose optimizer is older than the call."""
    models = theirs, copy.deepcopy(theirs)
    start, optimizers = copy.deepcopy(theirs.state_dict()), [torch.optim.SGD(x.parameters(), lr=0.1) for x in models]
    assert len(fs.inject.report(fs.accelerate(models[1])).replaced) >= 14
    with torch.no_grad():
        expected, found = (predict(x.eval()) for x in models)
    assert expected.std() > 1 and (found - expected).abs().max() < 1e-3
    steps = []
    for model, optimizer in zip(models, optimizers, strict=True):
        torch.manual_seed(1)
        (predict(model.train()) - expected.roll(1, -1)).square().mean().sqrt().backward()
        optimizer.step()
        steps.append({name: x - start[name] for name, x in model.state_dict().items() if x.is_floating_point()})
    assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=1e-4)
    moved = {name: x for name, x in steps[0].items() if x.abs().max() > 1e-4}
    assert len(moved) > 100
    assert_within(relative_errors({name: steps[1][name] for name in moved}, moved), 5e-3)


def test_a_whole_esmfold():
    transformers = pytest.importorskip("transformers")
    trunk = {"num_blocks": 2, "sequence_state_dim": 64, "pairwise_state_dim": 32, "dropout": 0.1, "max_recycles": 1}
    trunk |= {"sequence_head_width": 16, "pairwise_head_width": 16, "chunk_size": None}
    trunk |= {"structure_module": {"num_blocks": 2, "sequence_dim": 48, "pairwise_dim": 32, "resnet_dim": 16}}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vocabulary = transformers.models.esm.configuration_esm.get_default_vocab_list()
    config = transformers.EsmConfig(
        **sizes,
        vocab_size=33,
        pad_token_id=1,
        vocab_list=list(vocabulary),
        is_folding_model=True,
        esmfold_config={"trunk": trunk, "fp16_esm": False},
    )
    sequences, mask = torch.randint(20, (2, 17)), torch.ones(2, 17, dtype=torch.long)
    mask[1, -2:] = 0
    assert_whole_models_agree(
        randomise(transformers.EsmForProteinFolding(config), step=0.1),
        lambda model: model(sequences, mask, num_recycles=1).positions[-1][mask.bool()],
    )


def test_a_whole_openfold():
    """By hand, with a checkout of OpenFold on PYTHONPATH."""
    pytest.importorskip("openfold")
    config = importlib.import_module("openfold.config").model_config("model_1_ptm")
    config.model.evoformer_stack.no_blocks = config.model.structure_module.no_blocks = 2
    config.model.extra_msa.extra_msa_stack.no_blocks = config.model.template.template_pair_stack.no_blocks = 1
    config.globals.chunk_size, n = None, 13
    ones, noise, zeros = torch.ones, torch.randn, partial(torch.zeros, dtype=torch.long)
    batch = {"aatype": torch.randint(20, (n,)), "residue_index": torch.arange(n), "seq_mask": ones(n)}
    batch |= {"target_feat": noise(n, 22), "msa_feat": noise(5, n, 49), "msa_mask": ones(5, n)}
    batch |= {"extra_msa": torch.randint(22, (6, n)), "extra_msa_mask": ones(6, n)}
    batch |= {"extra_has_deletion": ones(6, n), "extra_deletion_value": noise(6, n)}
    batch |= {"template_aatype": zeros(2, n), "template_mask": ones(2), "template_pseudo_beta": 5 * noise(2, n, 3)}
    batch |= {"template_all_atom_positions": 5 * noise(2, n, 37, 3), "template_all_atom_mask": ones(2, n, 37)}
    batch |= {"template_pseudo_beta_mask": ones(2, n), "template_torsion_angles_mask": ones(2, n, 7)}
    batch |= {f"template_{x}torsion_angles_sin_cos": noise(2, n, 7, 2) for x in ("", "alt_")}
    batch = importlib.import_module("openfold.data.data_transforms").make_atom14_masks(batch)
    batch = {name: torch.stack([x, x], -1) for name, x in batch.items()}  # One recycle.
    model = randomise(importlib.import_module("openfold.model.model").AlphaFold(config), step=0.1)
    assert_whole_models_agree(model, lambda model: model(dict(batch))["final_atom_positions"])
