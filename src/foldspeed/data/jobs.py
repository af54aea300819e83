"""What `predict` is asked to fold: jobs from sequences, tables and alignments."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from foldspeed.data import limits
from foldspeed.data.fasta import JobChain, Record, record_sequences, split_records, too_many_chains
from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.library import ALIGNMENTS, Library, Source, chains_of, is_of_openfold, make_up, sources
from foldspeed.data.matching import breaks_in, trace_of
from foldspeed.data.names import distinct_names, safe_name
from foldspeed.data.structure import read_structure
from foldspeed.data.tables import SUMMARY, SUMMARY_COLUMNS, table_rows
from foldspeed.data.text import read_text
from foldspeed.errors import InputError
from foldspeed.files import AnyPath


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # Safe as a file's name, and distinct among the jobs read with it.
    source: Path
    chains: tuple[JobChain, ...]  # The distinct ones.
    order: tuple[int, ...]  # Which of those each chain is, as they were typed.
    line: int | None = None
    templates: Path | None = None

    @property
    def residues(self) -> int:
        return sum(len(chain.sequence) * chain.copies for chain in self.chains)

    @property
    def place(self) -> str:
        return str(self.source) if self.line is None else f"{self.source}, line {self.line}"


@dataclass
class Jobs(Remarks):
    """`jobs` can be folded. `refused` could be read but cannot be folded, and each has its entry in `problems`."""

    jobs: list[Job] = field(default_factory=list)
    refused: list[Job] = field(default_factory=list)


def read_jobs(input: AnyPath, alignments: AnyPath | None = None, may_search: bool = False) -> Jobs:
    """The jobs of a file or a folder. Problems are collected, never raised.

    A sequence takes the best alignment of which it is the query, from `alignments`, a file or a folder, and from
    the input folder. If `alignments` lacks it, that is a problem unless the caller `may_search`.
    """
    found, path = Jobs(), Path(input)
    given = sources(_files_of(path, found)) if is_folder(path) else [(str(path),)]
    if not given and not found.problems:
        message = "The folder holds no FASTA, CSV, A3M, Stockholm or structure file. Name the folder that does."
        found.problems.append(InputError(path, message))
    collect_jobs(given, alignments, found, may_search, is_folder(path))
    return found


def _files_of(folder: Path, remarks: Remarks) -> list[str]:
    """Beside sequences, structures are more likely templates or results than jobs."""
    kinds = [Kind.FASTA, Kind.TABLE, *ALIGNMENTS]
    if not find_files(folder, kinds, Remarks(), also=is_of_openfold):
        kinds.append(Kind.STRUCTURE)
    files = find_files(folder, kinds, remarks, also=is_of_openfold)
    with suppress(InputError):
        if (summary := str(folder / SUMMARY)) in files and read_text(summary).startswith(",".join(SUMMARY_COLUMNS)):
            files.remove(summary)
            remarks.notes.append(f"{summary}: skipped, as it holds results.")
    return files


def collect_jobs(
    given: Sequence[Source],
    alignments: AnyPath | None,
    found: Jobs,
    may_search: bool = False,
    by_stem: bool = False,
) -> None:
    """Add the jobs of these sources to `found`. With `by_stem`, a FASTA file's only record takes the file's name."""
    jobs = []
    for source in given:
        own = _jobs_of(source, found)
        is_alone = by_stem and len(own) == 1 and kind_of(source[-1]) is Kind.FASTA
        jobs += [replace(own[0], name=safe_name(stem_of(source[0])))] if is_alone else own
    library = Library({x.sequence for job in jobs for x in job.chains if x.alignment is None}, found)
    for job in jobs:
        if job.line is None and job.chains[0].alignment:
            library.offer(job.source, job.chains)
    if alignments is not None:
        library.read(Path(alignments))
    jobs = [replace(job, chains=library.complete(job.place, job.chains)) for job in jobs]
    # As a job, an alignment that serves a record would fold the same thing again, or only a part of it.
    lent = {
        x for x in jobs if (users := library.used.get(x.source)) and (len(x.order) == 1 or make_up(x.chains) in users)
    }
    found.notes += [f"{x.source}: used as the alignment of a record, not as a job itself." for x in jobs if x in lent]
    jobs = [job for job in jobs if job not in lent]

    for job, name in zip(jobs, distinct_names([job.name for job in jobs]), strict=True):
        if name != job.name:
            found.notes.append(f"{job.place}: named {name}, as an earlier job is named {job.name}.")
        fault, bare = None, [x.sequence for x in job.chains if x.alignment is None]
        if len(job.order) > limits.MAX_CHAINS:
            fault = too_many_chains(name, len(job.order))
        elif alignments is not None and bare and not may_search:
            whose = name if len(job.chains) == 1 else f"{name}'s chain {bare[0][:12]}..."
            nearest = library.nearest(bare[0])
            fault = (
                f"No alignment in {alignments} has the sequence of {whose} as its query.{nearest} Add one that does."
            )
        if fault:
            found.problems.append(InputError(job.source, fault, job.line))
        (found.refused if fault else found.jobs).append(replace(job, name=name))


def _jobs_of(source: Source, remarks: Remarks) -> list[Job]:
    """One bad record does not hide the others."""
    path, kind, jobs = Path(source[0]), kind_of(source[-1]), []
    with _noting(remarks):
        if kind in ALIGNMENTS:
            jobs.append(_alignment_job(source, remarks))
        elif kind is Kind.STRUCTURE:
            jobs.append(_structure_job(path, remarks))
        elif kind is Kind.TABLE:
            jobs += _table_jobs(path, remarks)
        else:
            for record in split_records(path, _list_of_jobs(path, ">")):
                with _noting(remarks):
                    jobs.append(_record_job(path, record, record.line, remarks))
    return jobs


@contextmanager
def _noting(remarks: Remarks) -> Iterator[None]:
    try:
        yield
    except InputError as problem:
        remarks.problems.append(problem)


def _list_of_jobs(path: Path, sign: str) -> str:
    """Its text, in which each job has the sign."""
    if (text := read_text(path, limits.MAX_LIST_BYTES)).count(sign) > limits.MAX_JOBS + 1:
        raise InputError(path, f"The file is over the limit of {limits.MAX_JOBS:,} jobs. Split it.")
    return text


def _job(name: str, source: Path, sequences: Sequence[str], line: int | None) -> Job:
    copies = Counter(sequences)
    chains, numbers = tuple(JobChain(*x) for x in copies.items()), {x: i for i, x in enumerate(copies)}
    return Job(safe_name(name or stem_of(source)), source, chains, tuple(numbers[x] for x in sequences), line)


def _alignment_job(source: Source, remarks: Remarks) -> Job:
    path, chains = Path(source[0]), chains_of(source, remarks)
    order = tuple(i for i, chain in enumerate(chains) for _ in range(min(chain.copies, limits.MAX_CHAINS + 1)))
    return Job(safe_name(path.absolute().name if source[1:] else stem_of(path)), path, tuple(chains), order)


def _structure_job(source: Path, remarks: Remarks) -> Job:
    for chain in (chains := read_structure(source)):
        if breaks := breaks_in(trace_of(chain)):
            place = f"{source}: chain {chain.id} is broken after its residue {breaks[0]}, but is folded as joined"
            remarks.notes.append(f"{place}. If residues are missing there, give the whole sequence as FASTA.")
    return _job(stem_of(source), source, [chain.sequence for chain in chains], None)


def _record_job(source: Path, record: Record, line: int, remarks: Remarks) -> Job:
    try:
        job, letters = _job(record.header, source, record_sequences(source, record), line), record.letters().upper()
    except InputError as problem:
        raise InputError(source, problem.message, max(line, problem.line or 0)) from None
    if re.search("[BZUJO]", letters):
        remarks.notes.append(f"{job.place}: B is read as D, Z as E, U as C, and J and O as X.")
    if re.fullmatch("[ACGTUN]{30,}", letters):
        remarks.notes.append(f"{job.place}: {job.name} looks like DNA or RNA, but is read as a protein.")
    return job


def _table_jobs(source: Path, remarks: Remarks) -> Iterator[Job]:
    if not (rows := list(table_rows(source, _list_of_jobs(source, "\n"), remarks.notes))):
        raise InputError(source, "The table has a header but no row. Add a job.")
    jobs, wanted = [], defaultdict[Path | None, set[str]](set)
    for row in rows:
        with _noting(remarks):
            job = replace(_record_job(source, row.record, row.record.line + 1, remarks), templates=row.templates)
            jobs.append((job, row.alignment))
            wanted[row.alignment].update(chain.sequence for chain in job.chains)

    @cache  # Many rows may name one file or folder.
    def library_of(place: Path) -> Library:
        (library := Library(wanted[place], remarks)).read(place)
        return library

    for job, place in jobs:
        with _noting(remarks):
            yield job if place is None else _with_alignments(job, library_of(place), place)


def _with_alignments(job: Job, library: Library, place: Path) -> Job:
    job = replace(job, chains=library.complete(job.place, job.chains))
    if bare := [chain.sequence for chain in job.chains if chain.alignment is None]:
        message = f"{place} does not have each chain of {job.name} as a query.{library.nearest(bare[0])}"
        raise InputError(job.source, f"{message} Correct the sequence or a3mpath.", job.line)
    return job
