"""The model on uneven shards over three processes, against one process."""

import warnings

import pytest
import torch
import torch.distributed as dist

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.ops import WHOLE, tiled
from foldspeed.ops.comparison import relative_errors
from tests.support.devices import HAS_GPU
from tests.support.errors import assert_within
from tests.support.models import example, small_config
from tests.support.sharding import ProcessShards, sum_over_ranks

RANKS = 3
RUNS = (("reference", torch.float64, 1e-9), ("tiled", torch.float64, 1e-9), ("native", torch.float32, 5e-3))


def results(backend, dtype, shards):
    torch.manual_seed(0)
    config = small_config(extra_rows=2)  # One rank has no extra row.
    model, batch = fs.accelerate(randomise(fs.AlphaFold(config)), backend).to(dtype), example(config)
    for layer in model.modules():
        if isinstance(layer, fs.nn.Layer):
            layer.shards = shards
    out = model(batch)
    assert len(out["pair"]) == len(shards.split(batch["aatype"], 0))
    out |= {key: shards.gather(out[key], 0, len(batch["aatype"])) for key in ("distogram_logits", "pae_logits")}
    total, _ = fs.AlphaFoldLoss(config)(out, batch)
    (total / shards.size).backward()
    found = {name: x.grad if shards is WHOLE else sum_over_ranks(x.grad) for name, x in model.named_parameters()}
    with torch.no_grad():
        predicted = model.eval()(batch)
    return found | {"total": total.detach()} | {key: predicted[key] for key in ("atom_positions", "ptm")}


def rank_main(rank, folder):
    torch.set_num_threads(1)
    tiled.CPU_TILE = 1000  # Several bands on each rank.
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS)
    torch.save([results(backend, dtype, ProcessShards()) for backend, dtype, _ in RUNS], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.ci
def test_outputs_and_every_gradient_with_dropout_on(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path,), RANKS)
    truth = results("reference", torch.float64, WHOLE)
    for rank in range(RANKS):
        for found, (_, _, limit) in zip(torch.load(tmp_path / f"{rank}.pt"), RUNS, strict=True):
            assert_within(relative_errors(found, truth), limit)


def triangles(backend, dtype, shards, n):
    """Outgoing, then incoming on the transpose. It is the one op that gathers inside itself."""
    torch.manual_seed(0)
    layer = fs.accelerate(randomise(fs.nn.TriangleMultiplication(8, 12)), backend).to(dtype)
    layer.shards = shards
    pair, mask = torch.randn(n, n, 8, generator=torch.Generator().manual_seed(0)).to(dtype), torch.ones(n, n)

    def both(x):
        x = layer(shards.split(x, 0), mask)
        return shards.gather(layer(shards.transpose(x, n), mask), 0, n)

    with torch.no_grad():
        predicted = both(pair)
    (both(pair.requires_grad_()).sin().sum() / shards.size).backward()
    leaves = dict(layer.named_parameters(), pair=pair)
    return {name: x.grad if shards is WHOLE else sum_over_ranks(x.grad) for name, x in leaves.items()} | {
        "out": predicted
    }


def triton_main(rank, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS)
    torch.save([triangles("triton", torch.float32, ProcessShards(), n) for n in (2, 7)], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU, reason="these ranks are on the CPU, and need the interpreter")
def test_triton_gathers_its_operand_from_uneven_and_empty_shards(tmp_path):
    torch.multiprocessing.spawn(triton_main, (tmp_path,), RANKS)
    for rank in range(RANKS):
        for found, n in zip(torch.load(tmp_path / f"{rank}.pt"), (2, 7), strict=True):
            assert_within(relative_errors(found, triangles("reference", torch.float64, WHOLE, n)), 1e-5)
