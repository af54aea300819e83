"""Running one function on every rank: in this process, under the user's launcher, or in processes of our own."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from foldspeed.errors import FoldspeedError, SettingError
from foldspeed.parallel.world import ALONE, Seat, World, join, seat
from foldspeed.workers import import_path

_T = TypeVar("_T")

_SECONDS_FOR_THE_CAUSE = 5
_SIGNS_OF_A_LOST_RANK = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")
# The allocator's settings must come before torch's import.
_START = (
    "from foldspeed.memory import spare_page_faults; spare_page_faults(); "
    "from foldspeed.parallel.launch import serve; serve()"
)


class Rank(NamedTuple):
    """What the function is given."""

    world: World
    device: torch.device
    neighbours: int  # Ranks that share this one's memory, with itself.
    report: Callable[..., None]  # On rank 0 it reaches the caller's `on_report`.


class LostRank(FoldspeedError):
    """Another rank has ended, and has the cause."""


def count_ranks(devices: int) -> int:
    """Under a launcher, `devices` may be the number on this machine or on all. One always means this process alone."""
    if devices <= 1 or not (own := seat()):
        return devices
    if devices not in (own.size, own.local_size):
        raise SettingError(f"{devices} devices were asked for, but the launcher started {own.size}. Ask for those.")
    return own.size


def launch(
    function: Callable[[Rank], _T], count: int, device: torch.device, on_report: Callable[..., None] | None = None
) -> _T:
    """Run `function` on the ranks that `count_ranks` counted. -> rank 0's result, or under a launcher this rank's.

    Processes of our own take the GPUs from `device` on, or share out the CPU threads. They are sent the function by
    pickle, and all end when one fails or when this one does.
    """
    report = on_report or _nothing
    if count == 1:
        return function(Rank(ALONE, device, 1, report))
    if not (own := seat()):
        if device.type == "cuda" and (found := torch.cuda.device_count() - device.index) < count:
            cure = "Ask for fewer, or start it on several machines with torchrun or srun."
            raise SettingError(f"{count} devices were asked for, but there are {found} GPUs from {device} on. {cure}")
        return _supervise(function, count, device, report)
    logger, is_ours = logging.getLogger("foldspeed"), not dist.is_initialized()
    level = logger.level
    logger.setLevel(logging.ERROR if own.rank else level)
    try:
        result = _run(function, own, device, report)
    finally:
        logger.setLevel(level)
    if is_ours:
        dist.destroy_process_group()
    return result


def _nothing(*_: object) -> None:
    pass


def _run(function: Callable[[Rank], _T], own: Seat, device: torch.device, report: Any, store: Any = None) -> _T:
    # SLURM can show each task its own GPU and no other.
    if device.type == "cuda" and not (torch.cuda.device_count() == 1 and "SLURM_LOCALID" in os.environ):
        device = torch.device("cuda", own.local_rank + (device.index if store is not None else 0))
        if device.index >= (found := torch.cuda.device_count()):
            raise SettingError(f"This machine has {own.local_size} ranks but {found} GPUs. Start one for each GPU.")
    try:
        world = join(device, own, store)
        neighbours = own.local_size if device.type == "cpu" else 1
        result = function(Rank(world, device, neighbours, _nothing if own.rank else report))
        world.any(False)  # No rank may leave while another is still being sent something.
    except RuntimeError as error:
        if any(sign in str(error) for sign in _SIGNS_OF_A_LOST_RANK):
            raise LostRank(f"Rank {own.rank} lost another rank, whose own output has the cause.") from error
        raise
    return result


def _supervise(function: Callable[[Rank], _T], count: int, device: torch.device, report: Callable[..., None]) -> _T:
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", **os.environ}
    environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // count))
    environment["PYTHONPATH"] = import_path()
    ranks: dict[Connection, tuple[int, subprocess.Popen[bytes]]] = {}
    with ExitStack() as stack:
        meeting = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="foldspeed-")), "store"))
        for rank in range(count):
            ours, theirs = Pipe()
            with theirs:
                # In a session of its own, so that Ctrl-C reaches it only through this process.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            for ending in (ours.close, process.wait, process.kill):
                stack.callback(ending)
            ranks[ours] = rank, process
        for line, (rank, _) in ranks.items():
            with suppress(OSError):  # That it has ended will show below.
                line.send((function, Seat(rank, count, rank, count), device, meeting))
        with _signals_passed_to([process for _, process in ranks.values()]) as interrupted:
            try:
                return _listen(dict(ranks), report)
            except FoldspeedError:
                if interrupted:
                    raise KeyboardInterrupt from None
                raise


def _listen(ranks: dict[Any, tuple[int, "subprocess.Popen[bytes]"]], report: Callable[..., None]) -> Any:
    results: dict[int, Any] = {}
    later: BaseException | None = None
    deadline = None
    line: Any
    while ranks and (ready := wait(ranks, deadline and max(0, deadline - time.monotonic()))):
        for line in ready:
            rank, process = ranks[line]
            try:
                kind, *rest = line.recv()
            except (EOFError, OSError):
                raise FoldspeedError(_how_it_ended(rank, process.wait())) from None
            if kind == "log":
                logging.getLogger(rest[0]).log(rest[1], "%s", rest[2])
            elif kind == "warning":
                warnings.warn(rest[0], rest[1], stacklevel=2)
            elif kind == "report":
                report(*rest)
            elif kind == "result":
                results[ranks.pop(line)[0]] = rest[0]
            elif isinstance(rest[0], LostRank | KeyboardInterrupt):  # Another rank may have more to say.
                later, deadline = later or rest[0], deadline or time.monotonic() + _SECONDS_FOR_THE_CAUSE
                del ranks[line]
            else:
                raise rest[0]
    if later:
        raise later
    return results[0]


def _how_it_ended(rank: int, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"Rank {rank} was killed, which is what the system does when memory runs out. The others were stopped."
    how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
    return f"Rank {rank} ended {how}. The others were stopped."


@contextmanager
def _signals_passed_to(processes: list["subprocess.Popen[bytes]"]) -> Iterator[list[int]]:
    """A first Ctrl-C or SIGTERM reaches the ranks as SIGTERM. A second acts at once."""
    seen: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if seen:
            raise KeyboardInterrupt
        seen.append(number)
        for process in processes:
            process.terminate()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, pass_on) or signal.SIG_DFL for number in numbers}
    try:
        yield seen
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def serve() -> None:
    """The life of a rank that `launch` started."""
    line, one_at_a_time = Connection(int(sys.argv[1])), threading.Lock()
    function, own, device, meeting = line.recv()

    def send(*message: object) -> None:
        with one_at_a_time:
            line.send(message)

    def end_with_the_caller() -> None:
        with suppress(OSError):
            line.poll(None)
        os._exit(1)

    class Forwarding(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if own.rank == 0 or getattr(record, "from_any_rank", False):
                send("log", record.name, record.levelno, record.getMessage())

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    logging.getLogger("foldspeed").addHandler(Forwarding())
    logging.getLogger("foldspeed").setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: send("warning", str(message), RuntimeWarning)
    try:
        result = _run(function, own, device, lambda *x: send("report", *x), dist.FileStore(meeting, own.size))
        send("result", None if own.rank else result)
    except BaseException as error:
        error.add_note(f"On rank {own.rank}:\n{traceback.format_exc()}")
        try:
            send("error", error)
        except Exception:  # It cannot be pickled.
            send("error", RuntimeError(error.__notes__[-1]))
    sys.stdout.flush()
    os._exit(0)  # Taking a process group down can wait for ranks that are gone.
