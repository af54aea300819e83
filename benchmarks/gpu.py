"""Measure the Triton kernels against their targets for an H100, in bf16.

python benchmarks/gpu.py
"""

import argparse
import itertools
import subprocess
import sys
import time
from dataclasses import replace

import torch
from triton.testing import do_bench

import foldspeed as fs
from foldspeed.bench import Case, Side, subjects, worker
from foldspeed.machine import describe
from foldspeed.model import Footprint
from foldspeed.nn.base import randomise
from foldspeed.predict.folding import Query, fold

PARTS = ("verify", "layers", "block", "long", "graphs")
# Milliseconds at 512 residues: forward, and with backward.
TARGETS = {"attention": (0.95, 4.2), "multiplication": (0.65, 2.3)}
LAYERS = ("starting_attention", "ending_attention", "outgoing_multiplication", "incoming_multiplication")
OURS, COMPILED = Side("triton", 1), Side("reference", 1, compiled=True)


def milliseconds(subject: str, mode: str, side: Side) -> float:
    worker.load(Case(subject, mode, "bf16", 512, 128, device="cuda:0"), side)
    return 1e3 * min(worker.run() for _ in range(3))


def in_a_graph(subject: str, mode: str) -> float:
    """Milliseconds of ours with no Python, which on a slow host takes longer than the kernels."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        built = subjects.build(Case(subject, mode, "bf16", 512, 128, device="cuda:0"), OURS, torch.bfloat16)
        built.run()
        built.restore()
    with torch.cuda.graph(graph, stream=stream):
        built.run()
    return do_bench(graph.replay, return_mode="median")


def report(what: str, figure: str, is_met: bool) -> bool:
    print(f"{what:50}{figure:70}{'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def long_chain(residues: int, recycles: int, blocks: int) -> bool:
    """With all the rows and templates that the model takes, on random weights."""
    config = fs.config.preset("model_1_ptm")
    config = replace(config, msa=replace(config.msa, blocks=blocks))
    sizes, model = config.features, randomise(fs.AlphaFold(config), step=0.1).cuda().eval()
    chain, alignment = subjects.made_up_protein(residues, sizes.clusters + sizes.extra_rows)
    need = Footprint(
        config, "triton", torch.bfloat16, *alignment.rows.shape[::-1], sizes.templates, recycles, on_gpu=True
    )
    worker.release()
    torch.cuda.reset_peak_memory_stats()
    before, started = torch.cuda.memory_allocated(), time.perf_counter()
    query = Query([alignment], templates=[[chain] * sizes.templates])
    found = fold(fs.accelerate(model, "triton"), query, replace(sizes, recycles=recycles), dtype=torch.bfloat16)
    seconds, peak = time.perf_counter() - started, torch.cuda.max_memory_allocated() - before
    is_finite = all(torch.from_numpy(x).isfinite().all() for x in (found.chain.positions, found.plddt, found.pae))
    sizes = (f"{size / 1e9:.1f} GB" for size in (peak, need.total(), torch.cuda.max_memory_reserved()))
    figure = "{:.0f} s and {}; {} estimated, {} reserved".format(seconds, *sizes)
    return report(f"{residues} residues, {blocks} blocks, {recycles} recycles", figure, is_finite)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--residues", type=int, default=6000, help="of the long chain")
    parser.add_argument("--recycles", type=int, default=0)
    parser.add_argument("--blocks", type=int, default=48, help="fewer take less time, and the same memory")
    args, met = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU.\n")
    print(describe(torch.device("cuda")), flush=True)
    if "verify" in args.parts:
        status = subprocess.run([sys.executable, "-m", "foldspeed", "verify", "--backend", "triton"]).returncode
        met.append(report("foldspeed verify", f"exit status {status}", status == 0))
    if "layers" in args.parts:
        for layer in LAYERS:
            for mode, target in zip(("forward", "training"), TARGETS[layer.partition("_")[2]], strict=True):
                ms = milliseconds(layer, mode, OURS)
                met.append(report(f"{layer}, {mode}", f"{ms:.2f} ms, against {target}", ms <= target))
    if "block" in args.parts:
        theirs, ours = (milliseconds("block", "training", side) for side in (COMPILED, OURS))
        figure = f"{ours:.1f} ms; `reference` compiled {theirs:.1f} ms; {theirs / ours:.2f}×, against 2×"
        met.append(report("block, training", figure, theirs >= 2 * ours))
    if "long" in args.parts:
        met.append(long_chain(args.residues, args.recycles, args.blocks))
    for subject, mode in (
        itertools.product((*LAYERS, "block"), ("forward", "training")) if "graphs" in args.parts else ()
    ):
        print(f"{f'{subject}, {mode}':50}{in_a_graph(subject, mode):.2f} ms in a CUDA graph", flush=True)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
