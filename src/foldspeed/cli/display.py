"""Messages, tables and progress. Text from the user's files is never read as markup or as terminal codes."""

import itertools
import logging
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

import typer
from rich.console import Console
from rich.table import Table

from foldspeed.errors import FoldspeedError, SettingError, is_out_of_memory

if TYPE_CHECKING:
    from foldspeed.bench import Result
    from foldspeed.data import Survey
    from foldspeed.verify import Outcome

_OUT, _ERR = (Console(stderr=stderr, markup=False, emoji=False, highlight=False) for stderr in (False, True))
_SECONDS_BETWEEN_LINES = 20


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    _OUT.print(_printable(text), soft_wrap=True)


def _remark(text: str, style: str = "yellow") -> None:
    _ERR.print(_printable(text), style=style, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        (_remark if record.levelno >= logging.WARNING else say)(record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's log and warnings, and end a user's mistake with a message in place of a traceback."""
    logger, handler = logging.getLogger("foldspeed"), _Handler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _remark(str(message))
            yield
    except (FoldspeedError, OSError, MemoryError) as error:
        _remark(f"Error: {error}", "red")
        raise typer.Exit(2 if isinstance(error, SettingError) else 1) from None
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        _remark("Error: Out of memory. If other programs fill the GPU, choose another with --device, or cpu.", "red")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    finally:
        logger.removeHandler(handler)


class Bar:
    """A progress bar on a terminal. In a log file it is a line every now and then."""

    def __init__(self, title: str) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._title, self._last_line = title, time.monotonic()
        self._progress = Progress(
            *columns, TimeRemainingColumn(), console=_OUT, transient=True, disable=not _OUT.is_terminal
        )
        self._task = self._progress.add_task("", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def show(self, done: int, total: int, detail: str = "") -> None:
        self._progress.update(self._task, completed=done, total=total, description=detail)
        if self._progress.disable and (done == total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            say(f"{self._title} {done}/{total} {detail}".rstrip())
            self._last_line = time.monotonic()


def _table(headings: list[str], rows: list[list[object]]) -> None:
    if rows:
        table = Table(*headings, box=None, pad_edge=False)
        table.columns[0].overflow = "fold"
        for row in rows:
            table.add_row(*(_printable(str(cell)) for cell in row))
        _OUT.print(table, end="\n\n")


def show_survey(found: "Survey", only_remarks: bool) -> None:
    if not only_remarks:
        _table(
            ["Job", "Residues", "Copies", "MSA rows"],
            [[name, len(x.sequence), x.copies, x.msa_rows or "none"] for name, chains in found.jobs for x in chains],
        )
        _show_chains(found)
        if any(not chain.msa_rows for job in found.jobs for chain in job.chains):
            say("To predict a job with no MSA, pass --alignments or --msa-mode single_sequence.")
    listed = set() if only_remarks else set(map(str, found.chains))
    for note in found.notes:
        if note not in listed:
            _remark(note)
    for problem in found.problems:
        _remark(f"Problem: {problem}", "red")
    if not (only_remarks or found.problems):
        say("No problems.")


def _show_chains(found: "Survey") -> None:
    """A line for each, and no table, which would take minutes to lay out for the whole PDB."""
    chains, verdicts = [(path, x) for path, some in found.structures for x in some], found.chains
    for (path, chain), verdict in itertools.zip_longest(chains, verdicts):
        use = f" {'Used' if verdict.is_used else 'LEFT OUT'}, {verdict.reason}" if verdict else ""
        print(_printable(f"{path}, chain {chain.id}: {len(chain.sequence)} residues, {chain.resolved} resolved.{use}"))
    if verdicts:
        say(f"Chains that train would use: {sum(x.is_used for x in verdicts)} of {len(verdicts)}.")


def show_machine(machine: dict[str, str], notes: list[str]) -> None:
    say("; ".join(f"{name}: {value}" for name, value in machine.items()))
    for note in notes:
        say(note)


def show_outcomes(outcomes: list["Outcome"]) -> None:
    """A table for each backend, then a line for each check that did not pass."""

    def cell(group: list["Outcome"]) -> str:
        ran = [x for x in group if not x.failure]
        worst = max(ran, key=lambda x: (x.missed, x.error / x.limit), default=None)
        figures = "" if worst is None else f"{worst.error:.1e} {worst.error / worst.limit:.0%}"
        return f"{figures} {'MISS' if any(x.missed for x in group) else ''}".strip() or "skipped"

    say("\nEach cell has the error against float64 of the tensor that is nearest to its limit, and its share of that.")
    for (backend, device), group in itertools.groupby(outcomes, lambda x: x.check[:2]):
        own = list(group)
        ops, precisions = (list(dict.fromkeys(getattr(x.check, name) for x in own)) for name in ("op", "precision"))
        rows: list[list[object]] = [
            [op, *(cell([x for x in own if (x.check.op, x.check.precision) == (op, name)]) for name in precisions)]
            for op in ops
        ]
        say("")
        _table([f"{backend} on {device}", *precisions], rows)
    say("")
    for x in outcomes:
        if x.missed or x.skipped:
            check, tensor = x.check, x.tensor if re.match(r"out\b", x.tensor) else f"the gradient of {x.tensor}"
            what = x.failure or f"{tensor} errs by {x.error:.2e}, and the limit is {x.limit:.2e}"
            place = (
                f"{check.backend}, {check.op}, {check.precision}, {check.size} ({check.shape.rows} × {check.shape.n})"
            )
            say(f"{'Skipped' if x.skipped else 'MISS'}: {place}: {what}")
    missed, skipped = sum(x.missed for x in outcomes), sum(x.skipped for x in outcomes)
    say(f"{len(outcomes) - missed - skipped} checks passed, {missed} missed, {skipped} skipped for lack of memory.")
    if missed:
        say("Until that is mended, use a backend that passes, with --backend. Please report all of this output.")


def show_results(results: list["Result"]) -> None:
    """The sides of one case."""

    def cell(value: float | None, layout: str, unit: float = 1) -> str:
        return "" if value is None else layout.format(value / unit)

    case, rates = results[0].case, {x.side.threads: x.matmul_rate or 0 for x in results}
    title = f"{case.subject}, {case.mode}, {case.precision}, {case.sequences} × {case.residues}."
    title += f" Matmul: {', '.join(f'{rate / 1e9:.0f}' for rate in rates.values())} GFLOP/s."
    smaller = {(x.error_sequences, x.error_residues) for x in results} - {(None, None), (case.sequences, case.residues)}
    say("\n" + title + "".join(f" Errors at {s} × {n}." for s, n in smaller))
    _table(
        ["Side", "Threads", "Seconds", "Speed-up", "Of matmul", "Peak MB", "Error"],
        [
            [
                *(x.side.name, x.side.threads, cell(x.seconds, "{:.4g}"), cell(x.speedup, "{:.2f}×")),
                *(cell(x.share, "{:.0%}"), cell(x.peak_bytes, "{:.0f}", 1e6), cell(x.error, "{:.1e}")),
            ]
            for x in results
            if not x.failure
        ],
    )
    for x in results:
        if x.failure:
            say(f"{x.side.name} did not run: {x.failure}")
