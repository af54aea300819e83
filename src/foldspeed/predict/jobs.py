"""From the user's files and flags to a batch that is known to be sound, and on to the ranks."""

import logging
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from foldspeed import extras, report
from foldspeed.data import Job, read_jobs
from foldspeed.data.download import download
from foldspeed.data.folders import is_folder
from foldspeed.data.names import safe_name
from foldspeed.data.text import EmptyFile
from foldspeed.errors import InputError, raise_problems
from foldspeed.files import AnyPath
from foldspeed.ops import choose, device_for, dtype_for
from foldspeed.parallel.launch import count_ranks, launch
from foldspeed.parallel.wrapper import check_plan
from foldspeed.predict.batch import Batch, run
from foldspeed.predict.folding import Prediction
from foldspeed.predict.models import files_for
from foldspeed.predict.preparing import Sources
from foldspeed.predict.relaxing import check_relaxing
from foldspeed.predict.settings import Settings

log = logging.getLogger(__name__)


def predict(
    input: AnyPath,
    out: AnyPath,
    weights: AnyPath | None = None,
    *,
    on_job: Callable[[int, int], None] | None = None,
    keep_results: bool = True,
    **given: Any,
) -> list[Prediction]:
    """Fold each job of a file or a folder, and write its results to `out`. -> the best of each, in the input's order.

    The other arguments are the fields of `Settings`, which are named as the command's flags. All input is checked
    before the first job, and so is the memory that each needs. If a job then fails, the others finish, and an error
    lists the failures. Jobs that `out` has finished are read from there. `on_job` is given the number done and the
    number in all. With `keep_results=False` nothing is returned, which spares a large batch's memory.
    """
    settings = Settings(**given)
    place = device_for(settings.device, settings.backend)
    choose(settings.backend, place, dtype := dtype_for(settings.precision, settings.backend, place))
    check_plan(
        count := count_ranks(max(1, settings.dap) if settings.devices is None else settings.devices), settings.dap
    )
    if settings.relaxed:
        check_relaxing(settings)
    jobs, skipped, notes = _read(input, settings)
    kinds = [] if settings.msa_only else sorted({len(job.order) > 1 for job in jobs})
    files = {is_complex: _weights(weights, is_complex, settings) for is_complex in kinds}
    if not report.can_plot():
        log.warning(f"There will be no PNG plots. {extras.lacking('plot', 'Drawing')}")

    turns = list(range(len(jobs)))
    if settings.sort_queries_by == "length":
        turns.sort(key=lambda number: jobs[number].residues)
    elif settings.sort_queries_by == "random":
        random.Random(settings.random_seed).shuffle(turns)
    inputs = {x.resolve() for job in jobs for x in (job.source, *(chain.source for chain in job.chains)) if x}
    batch = Batch(jobs, turns, Path(out), files, settings, dtype, keep_results, list(map(str, skipped)), notes, inputs)
    return launch(partial(run, batch), count, place, on_job)


def _read(input: AnyPath, settings: Settings) -> tuple[list[Job], list[EmptyFile], list[str]]:
    """-> also the empty files of a folder, which fail by themselves, and the notes for the log."""
    sources = Sources(settings)
    found = read_jobs(input, settings.alignments, may_search=sources.searcher is not None)
    for job in found.jobs:
        try:
            sources.check(job)
        except InputError as problem:
            found.problems += [problem] * (str(problem) not in map(str, found.problems[-1:]))
    empty = [x for x in found.problems if isinstance(x, EmptyFile) and found.jobs and is_folder(Path(input))]
    raise_problems([x for x in found.problems if x not in empty])
    sources.check_templates(bool(settings.templates) or any(x.templates for x in found.jobs))
    for note in found.notes:
        log.warning(note)
    if not settings.jobname_prefix:
        return found.jobs, empty, found.notes
    digits, prefix = len(str(len(found.jobs))), safe_name(settings.jobname_prefix)
    jobs = [replace(job, name=f"{prefix}_{number:0{digits}}") for number, job in enumerate(found.jobs)]
    return (
        jobs,
        empty,
        found.notes + [f"{x.name} is {y.name}, of {y.place}." for x, y in zip(jobs, found.jobs, strict=True)],
    )


def _weights(weights: AnyPath | None, is_complex: bool, settings: Settings) -> list[Path]:
    try:
        return files_for(weights, is_complex, settings)
    except InputError:
        if weights or not settings.download_weights:
            raise
    download(settings.data, on_bytes=partial(_tell_of_download, set()))
    return files_for(weights, is_complex, settings)


def _tell_of_download(told: set[int], done: int, total: int) -> None:
    if (tenths := 10 * done // total) not in told:
        told.add(tenths)
        log.info(f"{done / 1e9:.1f} of {total / 1e9:.1f} GB")
