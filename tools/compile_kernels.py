"""Compile every Triton kernel, at each tile setting that it may pick, for GPUs that need not be here.

It prints registers, spills and shared memory. It exits 1 if a setting does not fit its target, if a matrix product
misses the tensor cores, or if a default setting spills.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

os.environ.pop("TRITON_INTERPRET", None)

import torch
from kernel_calls import DTYPES, TARGETS, WORKLOADS, calls_of, compiled, figures

from foldspeed.ops.triton import cards, tiles
from foldspeed.ops.triton.trust import summary


class Job(NamedTuple):
    target: str
    workload: str
    precision: str
    call: str
    tile: tiles.Tile
    is_default: bool


def jobs(args: argparse.Namespace) -> Iterator[Job]:
    for target in args.targets:
        card, seen = cards.Card("none", TARGETS[target].family, ""), set()
        for precision in args.precisions:
            for workload in args.workloads:
                for name, call in calls_of(workload, precision, card.family).items():
                    kind = precision, name if args.every_width else (call.kernel.__name__, call.size)
                    if kind not in seen and call.kernel.__name__ in (args.kernels or [call.kernel.__name__]):
                        seen.add(kind)
                        settings = call.settings(card)[: 1 if args.defaults else None]
                        for tile in (*settings, *[tiles.LAST_RESORT] * (call.size == "general" and not args.defaults)):
                            yield Job(target, workload, precision, name, tile, tile == settings[0])


def examine(job: Job) -> tuple[str, list[str]]:
    target = TARGETS[job.target]
    call = calls_of(job.workload, job.precision, target.family)[job.call]
    kernel, size, widths = job.call.split(" ", 2)
    line = f"{job.target:7}{job.precision:5}{kernel:25}{size:8}{' '.join(f'{x:3}' for x in job.tile)}"
    try:
        found = figures(compiled(call, job.tile, target.gpu))
    except Exception as error:
        return line, [f"does not compile: {summary(error)}"]
    faults = {
        "does not fit": found.shared > target.shared or found.tensor_memory > 512,
        "misses the tensor cores": found.products == "FMA",
        "spills by default": job.is_default and found.spilled > 0,
    }
    line += f"{found.registers:6}{found.spilled:7}{found.shared / 1024:7.0f}  {found.products:12} "
    line += widths.rpartition(" ")[0]
    return line, [fault for fault, is_there in faults.items() if is_there]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=["bf16", "fp32"], help="fp16 is like bf16")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kernels", nargs="+", help="by default all")
    parser.add_argument("--defaults", action="store_true", help="only the default settings")
    parser.add_argument("--every-width", action="store_true", help="and not one of each size that `tiles` tells apart")
    torch.set_num_threads(1)
    work, failed = list(jobs(parser.parse_args())), 0
    print(f"{'Target':12}{'Kernel':25}{'Size':9}BM  BN  BK warps/stages  Registers, spilled bytes, shared KB, products")
    with multiprocessing.get_context("fork").Pool() as pool:
        for line, faults in pool.imap(examine, work):
            print(line, *(f" FAULT: {fault}" for fault in faults), flush=True)
            failed += bool(faults)
    print(f"{len(work)} settings, {failed} with a fault.")
    sys.exit(1 if failed or not work else 0)


if __name__ == "__main__":
    main()
