"""Each side of a case gets a fresh process, and they take turns, so that a slow spell of the machine falls on all."""

import itertools
import multiprocessing.forkserver
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from foldspeed import memory
from foldspeed.bench import worker
from foldspeed.bench.arithmetic import flop
from foldspeed.bench.plan import Plan
from foldspeed.bench.records import Case, Report, Result
from foldspeed.errors import FoldspeedError, SettingError, is_out_of_memory

# float64 is slow and large, so past these sizes the error comes from a smaller case: (residues, sequences).
_LARGEST_TRUTH, _LARGEST_TRUTH_OF_MODEL = (256, 128), (24, 16)


class _Failure(FoldspeedError):
    """Of a call in another process."""


def run(
    plan: Plan, *, repeats: int = 3, errors: bool = True, on_case: Callable[[Report, list[Result]], None] | None = None
) -> Report:
    """Measure every case. A side that fails has the reason in its result, and the others go on.

    `on_case` is given the report so far and its newest results. It starts processes, so a script must call it
    under `if __name__ == "__main__":`.
    """
    if repeats < 1:
        raise SettingError(f"The number of repeats cannot be {repeats}. Give 1 or more.")
    report = Report(plan.machine, plan.notes, [])
    threads = max((side.threads for sides in plan.cases.values() for side in sides), default=1)
    # One truth serves a case in every precision, so those come together.
    for checked, cases in itertools.groupby(plan.cases, _checked):
        with tempfile.TemporaryDirectory(prefix="foldspeed-bench-") as folder:
            truth = _written_truth(checked, Path(folder, "truth.pt"), threads) if errors else None
            for case in cases:
                report.results += (results := _measure(plan, case, repeats, truth))
                if on_case:
                    on_case(report, results)
    return report


def _checked(case: Case) -> Case:
    residues, sequences = _LARGEST_TRUTH_OF_MODEL if case.subject == "model" else _LARGEST_TRUTH
    return replace(case, precision="", residues=min(case.residues, residues), sequences=min(case.sequences, sequences))


def _written_truth(case: Case, path: Path, threads: int) -> Path:
    try:
        with _process(threads) as call:
            call(worker.write_truth, case, path)
    except _Failure as failure:
        raise FoldspeedError(f"{case.subject} in float64: {failure}. --no-error leaves that out.") from None
    return path


def _measure(plan: Plan, case: Case, repeats: int, truth: Path | None) -> list[Result]:
    """The first run gives the memory and the error. The model takes so long that it counts as a timed run too."""
    sides, tuned, weighed_apart = plan.cases[case], not plan.stock_allocator, case.subject != "model"
    results = [Result(case, side, flop=flop(case, side.runner == "native")) for side in sides]
    checked = replace(_checked(case), precision=case.precision)
    with ExitStack() as stack:
        calls = {side: stack.enter_context(_process(side.threads)) for side in sides}
        meters = {count: stack.enter_context(_process(count)) for count in {side.threads for side in sides}}
        rates: dict[int, float] = {}

        def turns(step: Callable[[Result, Callable[..., Any]], None]) -> None:
            for result in (result for result in results if not result.failure):
                try:
                    step(result, calls[result.side])
                except _Failure as failure:
                    result.failure = str(failure)
                if case.device != "cpu":
                    with suppress(_Failure):
                        calls[result.side](worker.release)  # The next side may need the room.

        def weigh(result: Result, call: Callable[..., Any]) -> float:
            seconds, result.peak_bytes, result.error = call(worker.first_run, truth if checked == case else None)
            return seconds

        def load(result: Result, call: Callable[..., Any]) -> None:
            if tuned:
                call(memory.keep_freed, not weighed_apart)
            result.input_bytes = call(worker.load, case, result.side)
            if weighed_apart:
                weigh(result, call)
            if tuned:
                call(memory.keep_freed, True)

        def time(result: Result, call: Callable[..., Any]) -> None:
            result.times.append(weigh(result, call) if result.peak_bytes is None else call(worker.run))
            if not weighed_apart:
                call(worker.release)

        def check(result: Result, call: Callable[..., Any]) -> None:
            if checked != case:
                result.error = call(worker.error, checked, result.side, truth)
            result.error_sequences, result.error_residues = checked.sequences, checked.residues

        turns(load)
        for done in range(repeats + 1):
            for count, meter in meters.items():
                with suppress(_Failure):  # The sides' times stand without it.
                    rates[count] = max(rates.get(count, 0), meter(worker.matmul_rate, case.precision, case.device))
            if done < repeats:
                turns(time)
        if truth:
            turns(check)

    for result in results:
        result.matmul_rate, side = rates.get(result.side.threads), result.side
        others = [x.seconds for x in results if x.seconds and not x.side.ours and x.side.threads == side.threads]
        if side.ours and result.seconds and others:
            result.speedup = min(others) / result.seconds
    return results


@contextmanager
def _process(threads: int) -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs there."""
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # Then torch is imported once, and not by every process.
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far,))
    with _deaf_to_interrupts():
        multiprocessing.forkserver.ensure_running()
    process.start()
    far.close()

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            near.send((function, arguments))
            answer = near.recv()
        except (EOFError, OSError):
            process.join()
            if process.exitcode == -signal.SIGKILL:
                raise _Failure("its process was killed, most likely for lack of memory") from None
            raise _Failure(f"its process died, with status {process.exitcode}") from None
        if isinstance(answer, _Failure):
            raise answer
        return answer

    try:
        call(worker.begin, threads)
        yield call
    finally:
        process.kill()
        process.join()
        near.close()


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """So is a process that starts meanwhile, which would otherwise answer Ctrl-C with a traceback of its own."""
    main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGINT, signal.SIG_IGN) if main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGINT, before)


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends this process.
    # Otherwise a lock, which torch.compile makes, has a name that outlives this process, and Python warns of a leak.
    multiprocessing.set_start_method("fork", force=True)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            answer = function(*arguments)
        except Exception as error:
            reason = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
            answer = _Failure("out of memory" if is_out_of_memory(error) else reason)
        connection.send(answer)
