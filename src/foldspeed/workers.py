"""Calling a function in processes of our own, ahead of need.

multiprocessing would either fork a process that has threads and a GPU, or run the user's script again in each worker.
"""

import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from foldspeed.errors import FoldspeedError

_T = TypeVar("_T")
_Process = subprocess.Popen[bytes]


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_path() -> str:
    """The PYTHONPATH with which another process finds what this one does."""
    return os.pathsep.join(str(Path(path).absolute()) for path in sys.path)


def in_workers(
    function: Callable[[_T], Any], items: Iterable[_T], count: int, then: Callable[[Any], Any] = lambda x: x
) -> Generator[Any, None, None]:
    """`then(function(item))` for each, in order. An error is raised when its turn comes. Close it to end the workers.

    The function and its items travel by pickle, and `then` runs in a thread here. With no workers, both run in turn.
    """
    if not count:
        yield from (then(function(item)) for item in items)
        return
    items, idle = iter(items), queue.SimpleQueue[_Process]()

    def ask(item: _T) -> Any:
        process = idle.get()
        try:
            result = _answer(process, function, item)
        finally:
            idle.put(process)
        return then(result)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(count):
            idle.put(process := _start())
            stack.callback(_end, process)
        coming = deque(threads.submit(ask, item) for item in itertools.islice(items, count + 1))
        while coming:
            result = coming.popleft().result()
            coming.extend(threads.submit(ask, item) for item in itertools.islice(items, 1))
            yield result


def _start() -> _Process:
    environment = os.environ | {"PYTHONPATH": import_path(), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", "from foldspeed.workers import serve; serve()"]
    # In a session of its own, so that Ctrl-C is left to the caller.
    return subprocess.Popen(
        command, -1, None, subprocess.PIPE, subprocess.PIPE, env=environment, start_new_session=True
    )


def _end(process: _Process) -> None:
    process.kill()
    with suppress(OSError), process:  # Closes the pipes, and waits.
        pass


def _answer(process: _Process, function: Callable[[_T], Any], item: _T) -> Any:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(pickle.dumps((function, item)))
        process.stdin.flush()
        result, error = pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        cause = "If memory ran out, use fewer with --workers."
        raise FoldspeedError(f"A worker that reads data ended with status {process.wait()}. {cause}") from None
    if error:
        raise error
    return result


def serve() -> None:
    """The life of a worker. It ends when its caller does, and not on the SIGTERM that asks a whole job to save."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, item = pickle.load(sys.stdin.buffer)
            try:
                answer: tuple[Any, Exception | None] = function(item), None
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                answer = None, error
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)
