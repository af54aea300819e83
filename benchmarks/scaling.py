"""Measure what several CPU ranks of one thread gain over one, and work out the bytes that larger jobs would send.

python benchmarks/scaling.py
"""

import argparse
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist

import foldspeed as fs
from foldspeed import memory
from foldspeed.bench.subjects import made_up_protein
from foldspeed.features import prediction_features, training_features
from foldspeed.nn.base import randomise
from foldspeed.ops import autocast, dtype_for
from foldspeed.parallel.axial import shard_layers
from foldspeed.parallel.launch import launch
from foldspeed.parallel.moves import GroupShards
from foldspeed.parallel.parts import local
from foldspeed.train import Trainer

PARTS = ("stack", "prediction", "zero", "traffic")
CPU = torch.device("cpu")


def block_traffic(msa, pair, s, n, ranks, element_bytes, training):
    """The bytes that each rank sends for one Evoformer block. Training runs it twice forward, and once backward."""
    transposed = (2 * s * n * msa.width + 4 * n * n * pair.width) / ranks
    operands = 2 * n * n * pair.triangle_width
    gathered = operands + s * n * msa.outer_width + n * n * (msa.heads + 2 * pair.heads)
    unneeded = s * n * msa.width / ranks  # The recomputation does not send the MSA back.
    elements = 3 * (transposed + gathered) + operands - unneeded if training else transposed + gathered
    return elements * element_bytes * (ranks - 1) / ranks


@contextmanager
def counting():
    """Gives a list that takes the size of each message of axial parallelism."""
    sent, send = [], dist.batch_isend_irecv

    def counted(steps):
        sent.extend(step.tensor.nbytes for step in steps if step.op is dist.isend)
        return send(steps)

    with patch.object(dist, "batch_isend_irecv", counted):
        yield sent


def growth(function):
    """How far the process grows, when what is freed goes straight back to the system."""
    memory.keep_freed(False)
    memory.release_freed()
    with open("/proc/self/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")
    before = memory.kilobytes_in("proc/self/status")["VmHWM"]
    function()
    return memory.kilobytes_in("proc/self/status")["VmHWM"] - before


def stack(training, dtype, repeats, rank):
    """As the model runs it, from shards to shards. Rank 0 also takes turns alone. -> seconds and bytes, of both."""
    torch.set_num_threads(1)
    shards, shapes = GroupShards(dist.group.WORLD), ((128, 256, 256), (256, 256, 128))
    one, many = (randomise(fs.nn.EvoformerStack(2)).train(training) for _ in range(2))
    shard_layers(many, shards)
    masks, whole = [torch.ones(shape[:2]) for shape in shapes], [torch.randn(shape).to(dtype) for shape in shapes]

    def run(model, size=None):
        own = [x[:size, :size] if model is one else shards.split(x[:size, :size], 0) for x in whole]
        started, inputs = time.perf_counter(), [x.detach().requires_grad_(training) for x in own]
        with torch.set_grad_enabled(training), autocast(dtype):
            out = model(*inputs, *(x[:size, :size] for x in masks), torch.tensor(0))
        if training:
            torch.autograd.backward(out, own)
        return time.perf_counter() - started

    # Memory comes first: later, small tensors would be cut from holes in the heap, and never handed back.
    memory.keep_freed(False)
    rank.world.first(partial(run, one, 8)), run(many, 8)
    peaks = rank.world.first(partial(growth, partial(run, one))), max(rank.world.gather(growth(partial(run, many))))
    memory.keep_freed(True)
    times = [(rank.world.first(partial(run, one)), max(rank.world.gather(run(many)))) for _ in range(repeats)]
    return [*map(min, zip(*times, strict=True)), *peaks]


def prediction(residues, dtype, rank):
    """With one block in each stack, which takes the same memory as all."""
    config = fs.config.preset("initial_training")
    stacks = {name: replace(getattr(config, name), blocks=1) for name in ("msa", "extra_msa", "templates")}
    model = randomise(fs.AlphaFold(replace(config, **stacks)), step=0.1).eval()
    if rank.world.size > 1:
        shard_layers(model, GroupShards(dist.group.WORLD))
    peaks = []
    for n in (16, residues):  # The first loads the code.
        chain, alignment = made_up_protein(n, 128 + 1024)
        batch = prediction_features(alignment, config.features, templates=[chain] * 4, recycles=1)
        with torch.no_grad(), autocast(dtype):
            peaks.append(growth(partial(model, batch, logits=False)))
    return max(rank.world.gather(peaks[-1]))


def zero(rank):
    """The bytes of the whole model's weights and of Adam's state, after a step."""
    model = fs.AlphaFold.from_preset("initial_training")
    trainer = Trainer(fs.parallelize(model, zero=3) if rank.world.size > 1 else model)
    batch = training_features(*made_up_protein(8, 8), replace(model.config.features, recycles=0))
    trainer.step([batch], rank.world.size)
    state = [x for own in trainer.optimizer.state.values() for x in own.values()]
    return max(rank.world.gather(sum(local(x).untyped_storage().nbytes() for x in (*model.parameters(), *state))))


def traffic():
    config = fs.config.preset("finetuning")
    weights = 4 * sum(x.numel() for x in fs.AlphaFold.outline(config).parameters())
    sizes, passes = config.features, config.features.recycles / 2
    print("GB that each GPU sends in a step of `finetuning`, in bf16, with one example for each group:")
    for gpus, dap in ((8, 1), (8, 8), (64, 1), (64, 4), (512, 4), (512, 8)):
        axial = sum(
            msa.blocks * count * block_traffic(msa, config.pair, s, sizes.crop, dap, 2, training)
            for msa, s in ((config.msa, sizes.clusters), (config.extra_msa, sizes.extra_rows))
            for count, training in ((passes, False), (1, True))
        )
        once = weights * (gpus - 1) / gpus
        figures = (f"{x / 1e9:.2f}" for x in (axial, 2 * once, (3 + passes) * once))
        print("{} GPUs, dap {}: axial {}; weights {} up to ZeRO 2, and {} under ZeRO 3".format(gpus, dap, *figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--residues", type=int, default=512, help="of the prediction")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    dtype = dtype_for(args.precision)
    for training in (False, True) if "stack" in args.parts else ():
        slow, fast, large, small = launch(partial(stack, training, dtype, args.repeats), 2, CPU)
        print(
            f"Two blocks, {'training' if training else 'forward'}, 1 rank and 2: {slow:.2f} s and {fast:.2f} s "
            f"({slow / fast:.2f}×); {large / 1e6:.0f} MB and {small / 1e6:.0f} MB ({small / large:.2f}×)",
            flush=True,
        )
    for part, function in (("prediction", partial(prediction, args.residues, dtype)), ("zero", zero)):
        if part in args.parts:
            large, small = (launch(function, ranks, CPU) for ranks in (1, 4))
            print(f"{part}, 1 rank and 4: {large / 1e6:.0f} MB and {small / 1e6:.0f} MB ({small / large:.3f}×)")
    if "traffic" in args.parts:
        traffic()


if __name__ == "__main__":
    import scaling  # The ranks import what they run by its module's name.

    scaling.main()
