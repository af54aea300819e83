"""Which checks this machine can run, and running them."""

import multiprocessing
import os
import platform
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from foldspeed.errors import BackendError, SettingError
from foldspeed.machine import describe
from foldspeed.memory import available
from foldspeed.ops import BACKENDS, choose, device_for, dtype_for
from foldspeed.ops.cases import OPS, Shape
from foldspeed.ops.triton.cards import takes_tf32
from foldspeed.verify.checks import BLOCK, Check, Outcome, examine

PRECISIONS = ("fp32", "bf16", "fp16")
_ALPHAFOLD = Shape(3, 65, width=128, heads=4, head_width=32, residual=True)
_AWKWARD = Shape(17, 37, width=41, heads=3, head_width=24, strided=True, other=True, residual=True)
# Most of `triton`'s time is that of compiling. Large checks tune the kernels, and need the card to themselves.
_SHARED_OUT = ("awkward", "small")
_BYTES_PER_PROCESS = 2e9  # Of a GPU's memory, and of the host's.


class Plan(NamedTuple):
    checks: list[Check]
    machine: dict[str, str]
    notes: list[str]  # What is left out, and why.


def _sizes(op: str, device: torch.device, quick: bool) -> dict[str, Shape]:
    if op == BLOCK:
        return {"small": Shape(18, 20)}
    sizes = {"awkward": _AWKWARD, "small": _ALPHAFOLD}
    if not quick:
        # On a GPU that is enough tokens for the tuned tiles to be taken.
        rows, n, pair = (5, 531, 141) if device.type == "cpu" else (17, 1031, 259)
        sizes["large"] = replace(_ALPHAFOLD, rows=rows, n=pair if op == "triangle_multiplication" else n)
        sizes["far"] = replace(_ALPHAFOLD, far=True)
    return sizes


def plan(
    backends: Sequence[str] = (),
    device: str = "auto",
    precisions: Sequence[str] = (),
    ops: Sequence[str] = (),
    quick: bool = False,
) -> Plan:
    """What is left out is as in `foldspeed verify --help`. A backend that is named must be able to run."""
    known = {"backend": BACKENDS[1:], "precision": PRECISIONS, "op": (*OPS, BLOCK)}
    for (kind, names), given in zip(known.items(), (backends, precisions, ops), strict=True):
        for name in set(given) - set(names):
            raise SettingError(f"There is no {kind} {name!r}. Choose from: {', '.join(names)}.")
    checks, notes, machine = [], [], describe(device_for(device)) | {"python": platform.python_version()}
    for backend in dict.fromkeys(backends or known["backend"]):
        place, reasons = device_for("cpu" if backend == "native" and not backends else device, backend), {}
        for precision in dict.fromkeys(precisions or PRECISIONS):
            if reason := _obstacle(backend, place, precision, bool(precisions)):
                reasons[precision] = reason
                continue
            machine[backend] = choose(backend, place, dtype_for(precision)).detail or str(place)
            for op in dict.fromkeys(ops or known["op"]):
                checks += [Check(backend, place, precision, op, *size) for size in _sizes(op, place, quick).items()]
        for reason in dict.fromkeys(reasons.values()):
            left_out = ", ".join(precision for precision in reasons if reasons[precision] == reason)
            notes.append(f"`{backend}` is not checked in {left_out}: {reason}")
        if backends and backend not in machine:
            raise BackendError(notes[-1])
    if not checks:
        raise BackendError("\n".join(notes))
    return Plan(checks, machine, notes)


def _obstacle(backend: str, device: torch.device, precision: str, is_asked_for: bool) -> str | None:
    try:
        choose(backend, device, dtype_for(precision))
    except BackendError as error:
        return str(error).partition("cannot run: ")[2].removesuffix(" The `tiled` backend runs anywhere.")
    if precision == "fp32":
        return "torch has been told to round float32 to TF32." if takes_tf32(device) else None
    if backend == "reference":
        return "its error is what sets the limit."
    if device.type == "cpu" and backend != "triton" and not is_asked_for and dtype_for(precision) != dtype_for("auto"):
        return f"stock PyTorch, which sets the limit, is very slow in it on this CPU. Ask with --precision {precision}."
    return None


def run(plan: Plan) -> Iterator[Outcome]:
    """The outcomes, in no set order. On a GPU it starts processes, so call it under `if __name__ == "__main__":`."""
    shared_out = [
        check
        for check in plan.checks
        if (check.backend, check.device.type) == ("triton", "cuda") and check.size in _SHARED_OUT
    ]
    if shared_out:
        room = min(available(), available(shared_out[0].device)) // _BYTES_PER_PROCESS
        count, spawn = int(max(1, min(len(os.sched_getaffinity(0)), 16, room))), multiprocessing.get_context("spawn")
        processes = ProcessPoolExecutor(count, spawn, _begin)
        try:
            for check, future in [(check, processes.submit(examine, check)) for check in shared_out[::-1]]:
                try:
                    outcome = future.result()
                except BrokenExecutor:
                    yield Outcome(check, failure="a process died while this was to be checked")
                    continue
                if outcome.failure:  # The card may take only one process, or have had no room for so many.
                    shared_out.remove(check)
                else:
                    yield outcome
        finally:
            processes.shutdown(cancel_futures=True)
    yield from (examine(check) for check in plan.checks if check not in shared_out)


def _begin() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too.


def has_passed(outcomes: Sequence[Outcome]) -> bool:
    """Nothing has missed, and each op has run on each backend at some size."""
    ran = {(x.check.backend, x.check.op) for x in outcomes if not x.skipped}
    return all(not x.missed and (x.check.backend, x.check.op) in ran for x in outcomes)
