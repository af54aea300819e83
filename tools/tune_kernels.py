"""Time many tile settings of each Triton kernel on this machine's GPU, in the launches that real layers make.

It prints the best, for `tiles.py`. Settings that spill are marked, as a default may not.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
from pathlib import Path

import torch
import triton
from kernel_calls import DTYPES, WORKLOADS, calls_of, compiled, figures
from triton.backends.compiler import GPUTarget

from foldspeed.ops.triton import cards
from foldspeed.ops.triton.launching import Call, milliseconds
from foldspeed.ops.triton.tiles import Tile

_ATTENTION = ("attend", "query_gradient", "key_gradients", "bias_gradient")


def settings(call: Call, card: cards.Card) -> list[Tile]:
    name, general = call.kernel.__name__, call.size == "general"
    if call.size == "short" or name == "pack_mask":
        return call.settings(card)
    if name == "norm_backward":
        sides, warps, stages = [(0, 0, 0)], (1, 2, 4, 8), (1,)
    elif name in _ATTENTION:
        sides = [(m, n, 0) for m in (32, 64, 128) for n in (32, 64, 128) if (n if name == "key_gradients" else m) > 32]
        warps, stages = (4, 8), (1, 2) if general else (2, 3)
    elif name == "weight_gradient":
        sides, warps, stages = [(m, n, 128) for m in (32, 64) for n in (64, 128)], (4, 8), (3, 4)
    elif name == "finish":
        sides, warps, stages = list(itertools.product((64, 128), (64, 128), (32, 64))), (4, 8), (3,)
    else:
        k = 32 if general else 128 if call.size == "narrow" else 256
        sides = list(itertools.product((64, 128), (32, 64, 128), (k,)))
        warps, stages = (4, 8), (1, 2, 3)
    tried = (Tile(*side, *rest) for side in sides for rest in itertools.product(warps, stages))
    # Under 16 results for each thread, the warps repeat each other's work; over 64, they spill.
    sensible = [x for x in tried if not x.n or 16 <= x.m * x.n // (32 * x.warps) <= 64 or name == "weight_gradient"]
    return list(dict.fromkeys(map(call.fitted, [*call.settings(card), *sensible])))


def build(job: tuple[str, str, str, GPUTarget, str, Tile]) -> tuple[int, int]:
    """Into Triton's cache. -> registers and spilled bytes."""
    workload, precision, family, gpu, name, tile = job
    with contextlib.suppress(Exception):  # The timing will say why.
        kernel = compiled(calls_of(workload, precision, family, n=128)[name], tile, gpu)
        if gpu.backend == "cuda":
            triton.backends.nvidia.driver.CudaLauncher(kernel.src, kernel.metadata)
        return figures(kernel)[:2]
    return 0, 0


def timed(name: str, call: Call, tile: Tile) -> float:
    try:
        return milliseconds(call, tile)
    except RuntimeError as error:  # After a fault on the GPU, nothing more can run in this process.
        raise SystemExit(f"{name} failed at {tuple(tile)}: {str(error).splitlines()[0]}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["block"])
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--kernels", nargs="+", help="by default all")
    parser.add_argument("--residues", type=int, default=512)
    parser.add_argument("--json", type=Path, help="write every time to this file")
    args = parser.parse_args()
    if isinstance(card := cards.card(torch.device("cuda")), str):
        parser.exit(1, f"The kernels cannot run: {card}.\n")
    gpu, results = triton.runtime.driver.active.get_current_target(), {}
    for workload in args.workloads:
        where = workload, args.precision, card.family
        calls = calls_of(*where, n=128)
        # One launch of each kernel at each width, whatever its options.
        names = {name.rpartition(" ")[0]: name for name in calls if name.split()[0] in (args.kernels or name)}.values()
        jobs = [(name, tile) for name in names for tile in settings(calls[name], card)]
        with multiprocessing.get_context("spawn").Pool(initializer=torch.set_num_threads, initargs=[1]) as pool:
            usage = dict(zip(jobs, pool.map(build, [(*where, gpu, *job) for job in jobs], 1), strict=True))
        for name in names:
            call = calls_of(*where, "cuda", args.residues)[name]
            times = sorted((timed(name, call, tile), tile) for own, tile in jobs if own == name)
            results[f"{workload} {name}"] = [(ms, tile, usage[name, tile]) for ms, tile in times]
            best = (f"{ms * 1e3:.0f} {tuple(tile)}{'!' if usage[name, tile][1] else ''}" for ms, tile in times[:3])
            print(name.rpartition(" ")[0], "µs:", *best, flush=True)
        calls_of.cache_clear()
        if args.json:
            args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
