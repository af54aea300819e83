"""How evenly the kernels would share their work among more threads than this machine has.

Each worker's share runs alone and is timed. A round of work would last as long as its slowest share, and the time
between rounds is spent on one thread. Memory bandwidth and the cost of waking threads are not in the figures.
"""

import argparse
import ctypes
import time
from unittest import mock

import numpy as np
import torch

from foldspeed.bench import OPS, Case, Side, subjects
from foldspeed.memory import spare_page_faults
from foldspeed.ops import dtype_for
from foldspeed.ops.native import library

_INDEX, _POINTER = ctypes.c_int64, ctypes.c_void_p
_BODY = ctypes.CFUNCTYPE(None, _INDEX, _INDEX, _POINTER)
_PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int32, _INDEX, _INDEX, _INDEX, _BODY, _POINTER)


def shares(subject: subjects.Subject, threads: int) -> tuple[np.ndarray, float]:
    """-> seconds as [rounds, threads], and the seconds outside any round."""
    rounds = []

    @_PARALLEL_FOR
    def one_by_one(begin, end, _, body, context):
        rounds.append(np.zeros(threads))
        for worker in range(begin, end):
            started = time.perf_counter()
            body(worker, worker + 1, context)
            rounds[-1][worker] = time.perf_counter() - started
        return 0

    subject.restore()
    with (
        mock.patch.object(library, "_parallel_for", lambda: ctypes.cast(one_by_one, _POINTER).value),
        mock.patch.object(torch, "get_num_threads", lambda: threads),
    ):
        started = time.perf_counter()
        subject.run()
        return np.array(rounds), time.perf_counter() - started - np.sum(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=[*OPS, "block"])
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--residues", type=int, default=256)
    parser.add_argument("--sequences", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    spare_page_faults()
    print(f"{'':36}{'busy':>6}{'round ms':>10}{'other ms':>10}")
    for name in args.subjects:
        for mode in ("forward", "training"):
            case = Case(name, mode, "auto", args.residues, args.sequences)
            subject = subjects.build(case, Side("native", args.threads), dtype_for("auto"))
            runs, between = zip(*(shares(subject, args.threads) for _ in range(args.repeats)), strict=True)
            best = np.min(runs, 0)
            slowest, label = best.max(1).sum(), f"{name}, {mode}"
            print(f"{label:36}{best.mean(1).sum() / slowest:6.0%}{slowest * 1e3:10.1f}{min(between) * 1e3:10.1f}")


if __name__ == "__main__":
    main()
