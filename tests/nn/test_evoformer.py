"""Whole blocks at AlphaFold's widths, with 18 sequences of 20 residues."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize

import foldspeed as fs
from foldspeed.config import MSAConfig, PairConfig
from foldspeed.nn.base import randomise
from foldspeed.ops import autocast, tiled
from foldspeed.ops.comparison import relative_errors
from tests.support.errors import assert_within

S, N = 18, 20
SMALL = MSAConfig(width=16, heads=2, head_width=8, outer_width=4), PairConfig(16, 2, 8, 8)
MODULES = {
    "block": (fs.nn.EvoformerBlock, (256, 128)),
    "extra block": (lambda: fs.nn.EvoformerBlock(fs.Config().extra_msa), (64, 128)),
    "template stack": (fs.nn.PairStack, (64,)),
}
each_backend = pytest.mark.parametrize("backend", ["reference", "tiled", "native"])


def inputs(widths, dtype=torch.float32, batch=()):
    generator, shapes = torch.Generator().manual_seed(1), [(*batch, S, N), (*batch, N, N)][-len(widths) :]
    tensors = [torch.randn(*shape, width, generator=generator) for shape, width in zip(shapes, widths, strict=True)]
    masks = [(torch.rand(shape, generator=generator) > 0.2).float() for shape in shapes]
    return [x.bfloat16().to(dtype).requires_grad_() for x in tensors] + masks


def run(module, arguments, compute=torch.float32, **options):
    module.zero_grad()
    with autocast(compute):
        outputs = module(*arguments, **options)
    outputs, generator = outputs if isinstance(outputs, tuple) else (outputs,), torch.Generator().manual_seed(2)
    results = {f"output {i}": x.detach() for i, x in enumerate(outputs)}
    if torch.is_grad_enabled():
        torch.autograd.backward(
            outputs, [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in outputs]
        )
        results |= {f"input {i}": x.grad for i, x in enumerate(arguments) if x.requires_grad}
        results |= {name.removeprefix("_orig_mod."): x.grad for name, x in module.named_parameters()}
    return results


def results(name, backend, dtype):
    torch.manual_seed(0)
    make, widths = MODULES[name]
    module = fs.accelerate(randomise(make()), backend).to(torch.promote_types(dtype, torch.float32))
    return run(module, inputs(widths, dtype), dtype if dtype == torch.bfloat16 else torch.float32, seed=torch.tensor(3))


truth = functools.cache(lambda name: results(name, "reference", torch.float64))


def normed_errors(found, name):
    def normed(x):
        return F.layer_norm(x.double(), x.shape[-1:])

    return {
        key: (normed(x) - normed(truth(name)[key])).abs().mean().item() for key, x in found.items() if "output " in key
    }


@each_backend
@pytest.mark.parametrize("name", MODULES)
def test_float32_with_dropout(name, backend):
    found = results(name, backend, torch.float32)
    assert all(x.any() for key, x in truth(name).items() if "pair_norm.bias" not in key)
    assert_within(relative_errors(found, truth(name)), 5e-3)
    assert_within(normed_errors(found, name), 1e-5)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    "backend", ["reference", "tiled", "native", pytest.param("wide_bf16", marks=pytest.mark.slow)], indirect=True
)
def test_bfloat16(name, backend):
    with torch.no_grad():
        found = results(name, backend, torch.bfloat16)
    assert_within(normed_errors(found, name), 2e-2)


@pytest.mark.ci
@pytest.mark.parametrize("backend", ["native", "wide_bf16"], indirect=True)
def test_bfloat16_gradients_err_no_more_than_stock_pytorch(backend):
    stock, ours = (
        relative_errors(results("block", name, torch.bfloat16), truth("block")) for name in ("reference", backend)
    )
    assert_within(ours, {name: 1.25 * error for name, error in stock.items()})


@pytest.mark.parametrize(
    ("backend", "compiler", "dtype"),
    [
        ("auto", "aot_eager", torch.float32),
        pytest.param("native", "inductor", torch.float32, marks=pytest.mark.slow),
        pytest.param("native", "aot_eager", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("tiled", "aot_eager", torch.float32, marks=pytest.mark.slow),
        pytest.param("reference", "aot_eager", torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_block_compiles_as_one_graph(backend, compiler, dtype):
    torch.compiler.reset()
    block = fs.accelerate(randomise(fs.nn.EvoformerBlock()), backend)
    compiled, widths = torch.compile(block, fullgraph=True, backend=compiler), (256, 128)
    ours, eager = (run(module, inputs(widths, dtype), dtype, seed=torch.tensor(3)) for module in (compiled, block))
    assert_within(relative_errors(ours, eager), 1e-5 if backend in ("auto", "native") else 5e-3)
    assert run(compiled, inputs(widths, dtype), dtype)["output 0"].isfinite().all()  # With a seed of its own.
    with torch.no_grad():
        ours, eager = (run(module.eval(), inputs(widths, dtype), dtype) for module in (compiled, block))
    assert_within(relative_errors(ours, eager), 1e-5)


@each_backend
def test_checkpointing_recomputes_the_same_dropout(backend):
    stack, found = fs.accelerate(randomise(fs.nn.EvoformerStack(2, *SMALL)), backend), []
    for checkpointed, seed in ((True, 0), (False, 0), (True, 1)):
        torch.manual_seed(seed)
        stack.checkpoint_activations = checkpointed
        found.append(run(stack, inputs((16, 16))))
    assert all(torch.equal(x, found[1][name]) for name, x in found[0].items())
    assert not torch.allclose(found[0]["output 1"], found[2]["output 1"], atol=0.1)


@each_backend
@pytest.mark.parametrize("outer_product_first", [False, True])
def test_without_gradients_a_stack_gives_the_same_and_spares_its_inputs(backend, outer_product_first):
    msa = MSAConfig(width=16, heads=2, head_width=8, outer_width=4, outer_product_first=outer_product_first)
    stack, arguments = (
        fs.accelerate(randomise(fs.nn.EvoformerStack(2, msa, SMALL[1])), backend).eval(),
        inputs((16, 16)),
    )
    expected = stack(*arguments)
    with torch.inference_mode():
        torch.testing.assert_close(stack(*arguments), expected)
        assert all(map(torch.equal, arguments, inputs((16, 16))))
        torch.testing.assert_close(stack(*(x.clone() for x in arguments), inplace=True), expected)


@each_backend
@pytest.mark.parametrize("shape", [(1, N), (S, 1), (1, 1)], ids=str)
def test_a_mask_that_broadcasts_is_the_whole_mask(backend, shape):
    block = fs.accelerate(randomise(fs.nn.EvoformerBlock(*SMALL)), backend).eval()
    msa, pair, msa_mask, pair_mask = inputs((16, 16))
    small = msa_mask[: shape[0], : shape[1]].clone().index_fill_(0, torch.tensor(0), 1)
    torch.testing.assert_close(block(msa, pair, small, pair_mask), block(msa, pair, small.expand(S, N), pair_mask))


@each_backend
def test_a_batch_is_its_samples(backend):
    block, arguments = (
        fs.accelerate(randomise(fs.nn.EvoformerBlock(*SMALL)), backend).eval(),
        inputs((16, 16), batch=(2,)),
    )
    torch.testing.assert_close([x[1] for x in block(*arguments)], list(block(*(x[1] for x in arguments))))


@pytest.mark.parametrize(("layer", "shared"), [("outgoing", 0), ("incoming", 0), ("starting", 0), ("ending", 1)])
def test_dropout_is_shared_along_rows_but_around_the_ending_node(layer, shared):
    block = fs.nn.PairBlock(SMALL[1])
    torch.nn.init.ones_(getattr(block, layer).output.bias)
    dropped = block(torch.zeros(N, N, 16), torch.ones(N, N)) == 0
    assert (dropped == dropped.narrow(shared, 0, 1)).all() and not (dropped == dropped.narrow(1 - shared, 0, 1)).all()


def test_a_parametrized_weight_is_used_and_trained():
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return 2 * weight

    plain, x = randomise(fs.nn.Transition(16, 2)), torch.randn(3, 5, 16)
    doubled = copy.deepcopy(plain)
    parametrize.register_parametrization(doubled.contract, "weight", Doubled())
    torch.testing.assert_close(doubled(x) - plain.contract.bias, 2 * (plain(x) - plain.contract.bias))
    for layer in (plain, doubled):
        layer(x).sum().backward()
    torch.testing.assert_close(doubled.contract.parametrizations.weight.original.grad, 2 * plain.contract.weight.grad)


def test_accelerate_sets_every_layer_and_survives_copying():
    stack = fs.nn.EvoformerStack(1, *SMALL)
    parameters = list(stack.parameters())
    assert fs.accelerate(stack, "tiled") is stack and all(map(lambda a, b: a is b, parameters, stack.parameters()))
    for module in (stack, copy.deepcopy(stack), pickle.loads(pickle.dumps(stack))):
        assert {layer.ops.backend for layer in module.modules() if isinstance(layer, fs.nn.Layer)} == {"tiled"}
    assert fs.nn.Transition(8, 2).ops.backend == "auto"
    with pytest.warns(UserWarning, match="Linear has no layer that foldspeed knows"):
        fs.accelerate(torch.nn.Linear(2, 2))


@each_backend
def test_hooks_keep_each_blocks_own_output(backend):
    stack, kept = fs.accelerate(randomise(fs.nn.EvoformerStack(2, *SMALL)), backend).eval(), []
    stack.blocks[0].register_forward_hook(lambda _, __, result: kept.append(result))
    stack(*inputs((16, 16)))
    with torch.no_grad():
        stack(*inputs((16, 16)))
    torch.testing.assert_close(*kept)


def test_a_trace_without_gradients_misses_no_layer():
    block, arguments = randomise(fs.nn.EvoformerBlock(*SMALL)).eval(), inputs((16, 16))
    with torch.no_grad():
        traced = make_fx(block)(*(torch.zeros_like(x) for x in arguments))
        torch.testing.assert_close(traced(*arguments), block(*arguments))


def test_a_block_runs_on_the_meta_device():
    msa, pair = fs.nn.EvoformerBlock(*SMALL).to("meta")(*(x.to("meta") for x in inputs((16, 16))))
    assert (msa.shape, pair.shape) == ((S, N, 16), (N, N, 16))


@pytest.mark.parametrize("backend", ["tiled", "native"])
def test_gradients_of_bfloat16_weights_are_summed_in_float32(backend, monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 1)
    layer, x = fs.accelerate(fs.nn.Transition(8, 1), backend).bfloat16(), torch.randn(512, 1, 8).bfloat16()
    layer(x).sum().backward()
    assert layer.contract.bias.grad.tolist() == [512] * 8  # In bfloat16, 256 + 1 is 256.
