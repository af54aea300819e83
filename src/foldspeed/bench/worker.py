"""What runs in a side's own process. The functions are called from outside, one at a time."""

import gc
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from foldspeed import memory
from foldspeed.bench import subjects
from foldspeed.bench.records import Case, Side
from foldspeed.ops import choose, dtype_for
from foldspeed.ops.native import library

_WARMING_SIZE = 8
_subject: list[subjects.Subject] = []  # A process has one, which lasts from call to call.


def begin(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.showwarning = lambda *_, **__: None  # The peer's are not the user's to mend, and `plan` has given ours.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If a side does not fit, Linux ends no other program.


def load(case: Case, side: Side) -> int:
    """Make the subject, with its code loaded or compiled. -> the bytes of its inputs."""
    dtype = dtype_for(case.precision)
    if not side.compiled:
        subjects.build(replace(case, residues=_WARMING_SIZE, sequences=_WARMING_SIZE), side, dtype).run()
    _subject[:] = [subjects.build(case, side, dtype)]
    if side.compiled:
        _subject[0].run()
    return sum(x.nbytes for x in _subject[0].inputs)


def first_run(truth: Path | None) -> tuple[float, int, float | None]:
    """-> seconds, how far the process grew, and the error against the tensors in `truth`."""
    (subject,) = _subject
    subject.restore()
    gc.collect()
    memory.release_freed()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text(
            "5"
        )  # Linux forgets the peak so far. Elsewhere, that of `load` hides some.
    before, started = _peak(), time.perf_counter()
    found = subject.run()
    return time.perf_counter() - started, _peak() - before, None if truth is None else _error(found, truth)


def run() -> float:
    (subject,) = _subject
    subject.restore()
    return _seconds(subject.run)


def write_truth(case: Case, path: Path) -> None:
    torch.save(subjects.build(case, Side("reference", 0), torch.float64).run(), path)


def error(case: Case, side: Side, truth: Path) -> float:
    return _error(subjects.build(case, side, dtype_for(case.precision)).run(), truth)


def matmul_rate(precision: str) -> float:
    """FLOP a second, from the faster of torch's product and ours. Neither is the faster on every CPU."""
    dtype, threads = dtype_for(precision), torch.get_num_threads()
    native = choose("auto", "cpu", dtype)
    products: list[tuple[Callable[..., object], tuple[int, ...]]] = []
    if native.backend == "native":
        products.append((lambda *x: library.build_for(dtype).call("bmm", False, *x), (threads, 1536, 1024, 512)))
    # Without the instructions, torch takes minutes over a large product in bfloat16.
    if dtype == torch.float32 or native.detail.endswith("bf16") or not products:
        size = 1024 * round(threads ** (1 / 3) + 0.4)
        products.append((lambda a, b, out: torch.mm(a[0], b[0], out=out[0]), (1, size, size, size)))
    rates = []
    for multiply, (batch, m, k, n) in products:
        tensors = [torch.randn(batch, *shape).to(dtype) for shape in ((m, k), (k, n), (m, n))]
        rates += [2 * batch * m * k * n / _seconds(multiply, *tensors) for _ in range(6)]
    return max(rates)


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _peak() -> int:
    if peak := memory.kilobytes_in("proc/self/status").get("VmHWM"):
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _error(found: dict[str, Tensor], path: Path) -> float:
    """Of the worst tensor. One that is zero in exact arithmetic (softmax ignores a constant) has no relative error."""
    truth = torch.load(path, weights_only=True)
    least = 1e-12 * max(x.norm() for x in truth.values())
    return (
        torch.stack([(found[key] - x).norm() / x.norm() for key, x in truth.items() if x.norm() > least]).max().item()
    )
