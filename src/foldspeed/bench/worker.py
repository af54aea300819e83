"""What runs in a side's own process. The functions are called from outside, one at a time."""

import gc
import statistics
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
from foldspeed.ops.comparison import relative_errors
from foldspeed.ops.native import library

_WARMING_SIZE = 8
_RUNS_ON_A_GPU = 9  # One takes too little time to be timed from the host.
_loaded: list[tuple[Case, subjects.Subject]] = []  # A process has one, which lasts from call to call.


def begin(threads: int) -> None:
    torch.set_num_threads(threads)
    warnings.showwarning = lambda *_, **__: None  # The peer's are not the user's to mend, and `plan` has given ours.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If a side does not fit, Linux ends no other program.


def load(case: Case, side: Side) -> int:
    """Make the subject, with its code loaded, compiled and tuned. -> the bytes of its inputs."""
    dtype, warms_whole = dtype_for(case.precision), side.compiled or case.device != "cpu"
    if case.device != "cpu":
        torch.cuda.set_device(case.device)
    if not warms_whole:
        subjects.build(replace(case, residues=_WARMING_SIZE, sequences=_WARMING_SIZE), side, dtype).run()
    _loaded[:] = [(case, subject := subjects.build(case, side, dtype))]
    if warms_whole:
        subject.run()
    return sum(x.nbytes for x in subject.inputs)


def first_run(truth: Path | None) -> tuple[float, int, float | None]:
    """-> seconds, how far the process or its share of the GPU grew, and the error against the tensors in `truth`."""
    ((case, subject),) = _loaded
    subject.restore()
    release()
    if case.device == "cpu":
        # Linux forgets the peak so far. Elsewhere, that of `load` hides some.
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        peak, wait = _peak, lambda: None
    else:
        torch.cuda.reset_peak_memory_stats()
        peak, wait = torch.cuda.max_memory_allocated, torch.cuda.synchronize
    wait()
    before, started = peak(), time.perf_counter()
    found = subject.run()
    wait()
    return time.perf_counter() - started, peak() - before, None if truth is None else _error(found, truth)


def run() -> float:
    ((case, subject),) = _loaded
    if case.device != "cpu":
        return _seconds_on_gpu(subject.run, subject.restore, 1 if case.subject == "model" else _RUNS_ON_A_GPU)
    subject.restore()
    return _seconds(subject.run)


def release() -> None:
    gc.collect()
    memory.release_freed()
    torch.cuda.empty_cache()


def write_truth(case: Case, path: Path) -> None:
    torch.save(subjects.build(case, Side("reference", 0), torch.float64).run(), path)


def error(case: Case, side: Side, truth: Path) -> float:
    return _error(subjects.build(case, side, dtype_for(case.precision)).run(), truth)


def matmul_rate(precision: str, device: str) -> float:
    """FLOP a second, from the faster of torch's product and ours. Neither is the faster on every CPU."""
    dtype, threads = dtype_for(precision), torch.get_num_threads()
    if device != "cpu":
        torch.cuda.set_device(device)
        a, b = torch.randn(2, 8192, 8192, dtype=dtype, device=device)
        return 2 * 8192**3 / _seconds_on_gpu(lambda: a @ b, lambda: None, _RUNS_ON_A_GPU)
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


def _seconds_on_gpu(function: Callable[[], object], before: Callable[[], object], runs: int) -> float:
    """The median of runs that follow each other as a model's layers do, with no wait between them."""
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in marks:
        before()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in marks) / 1e3


def _peak() -> int:
    if peak := memory.kilobytes_in("proc/self/status").get("VmHWM"):
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _error(found: dict[str, Tensor], path: Path) -> float:
    """Of the worst tensor."""
    return torch.tensor(list(relative_errors(found, torch.load(path, weights_only=True)).values())).max().item()
