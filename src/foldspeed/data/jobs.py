"""What `predict` is asked to fold: jobs from FASTA and A3M files, each with its alignment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from foldspeed.data.a3m import a3m_chains
from foldspeed.data.fasta import JobChain, record_chains, split_records
from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.matching import QueryIndex, difference
from foldspeed.data.names import distinct_names, safe_name
from foldspeed.data.text import AnyPath, read_text
from foldspeed.errors import InputError
from foldspeed.protein.records import Alignment


@dataclass(frozen=True, eq=False)
class Job:
    name: str  # Safe as a file's name, and distinct among the jobs read with it.
    source: Path
    chains: tuple[JobChain, ...]
    line: int | None = None  # Of a FASTA record's header.


@dataclass
class Jobs(Remarks):
    """`jobs` can be folded. `refused` could be read but cannot be folded, and each has its entry in `problems`."""

    jobs: list[Job] = field(default_factory=list)
    refused: list[Job] = field(default_factory=list)


def read_jobs(input: AnyPath, alignments: AnyPath | None = None) -> Jobs:
    """The jobs of a FASTA file, an A3M file or a folder of them. Problems are collected, never raised.

    A FASTA record takes the deepest alignment of its sequence from `alignments`, a file or a folder, and from the
    input folder.
    """
    found, path = Jobs(), Path(input)
    files = find_files(path, [Kind.FASTA, Kind.A3M], found) if is_folder(path) else [path]
    if not files and not found.problems:
        found.problems.append(InputError(path, "The folder holds no FASTA or A3M file. Name the folder that does."))
    collect_jobs(files, alignments, found)
    return found


def collect_jobs(files: Sequence[Path], alignments: AnyPath | None, found: Jobs) -> None:
    """Add the jobs of these files to `found`."""
    jobs = [job for path in files for job in _file_jobs(path, found)]
    library = _Library(jobs, found)
    if alignments is not None:
        library.read(Path(alignments))
    jobs = [replace(job, chains=tuple(library.complete(job, chain) for chain in job.chains)) for job in jobs]
    jobs = [job for job in jobs if not library.has_lent(job)]

    for job, name in zip(jobs, distinct_names([job.name for job in jobs]), strict=True):
        if name != job.name:
            found.notes.append(f"{_place(job)}: named {name}, as an earlier job is named {job.name}.")
        fault = None
        if (count := sum(chain.copies for chain in job.chains)) > 1:
            fault = f"{name} is a complex of {count} chains, and only monomers can be folded. Make a job of each chain."
        elif alignments is not None and job.chains[0].alignment is None:
            nearest = library.nearest(job.chains[0].sequence)
            fault = f"No alignment in {alignments} has the sequence of {name} as its query.{nearest} Add one that does."
        if fault:
            found.problems.append(InputError(job.source, fault, job.line))
        (found.refused if fault else found.jobs).append(replace(job, name=name))


def _file_jobs(path: Path, remarks: Remarks) -> list[Job]:
    try:
        if kind_of(path) is Kind.A3M:
            return [Job(safe_name(stem_of(path)), path, tuple(a3m_chains(path)))]
        text = read_text(path)
        if kind_of(path) is Kind.STRUCTURE:
            raise InputError(path, "This is a structure. Give its sequence as FASTA, or its alignment as A3M.")
        records = split_records(path, text)
    except InputError as problem:
        remarks.problems.append(problem)
        return []
    jobs = []
    for record in records:
        try:
            job = Job(safe_name(record.header or stem_of(path)), path, tuple(record_chains(path, record)), record.line)
        except InputError as problem:
            remarks.problems.append(problem)
            continue
        letters = record.letters().upper()
        if re.search("[BZUJO]", letters):
            remarks.notes.append(f"{_place(job)}: B is read as D, Z as E, U as C, and J and O as X.")
        if re.fullmatch("[ACGTUN]{30,}", letters):
            remarks.notes.append(f"{_place(job)}: {job.name} looks like DNA or RNA, but is read as a protein.")
        jobs.append(job)
    return jobs


class _Library:
    """The alignments on offer to FASTA records, by their query. Only those that a record wants stay in memory."""

    def __init__(self, jobs: Sequence[Job], remarks: Remarks) -> None:
        self._remarks = remarks
        self._wanted = {chain.sequence for job in jobs for chain in job.chains if chain.alignment is None}
        self._files: dict[str, list[Path]] = defaultdict(list)
        self._deepest: dict[str, tuple[Path, Alignment]] = {}
        self._index: QueryIndex | None = None
        self._inputs = {job.source.resolve() for job in jobs}
        for job in jobs:
            self._offer(job.source, job.chains)

    def read(self, source: Path) -> None:
        files = find_files(source, [Kind.A3M], self._remarks, recursive=True) if is_folder(source) else [source]
        for path in files:
            try:
                chains = a3m_chains(path)
            except InputError as problem:
                if str(problem) not in map(str, self._remarks.problems):  # It may be among the inputs too.
                    self._remarks.problems.append(problem)
                continue
            if path.resolve() not in self._inputs:
                self._offer(path, chains)

    def complete(self, job: Job, chain: JobChain) -> JobChain:
        """The chain with an alignment, if it has or can be given one."""
        if chain.alignment is not None or chain.sequence not in self._deepest:
            return chain
        path, alignment = self._deepest[chain.sequence]
        if (count := len(self._files[chain.sequence])) > 1:
            self._remarks.notes.append(f"{_place(job)}: {count} alignments match, and the deepest is used, {path}.")
        return replace(chain, alignment=alignment)

    def has_lent(self, job: Job) -> bool:
        """Whether this A3M file serves a FASTA record, so that as a job it would fold the same thing again."""
        chain, *others = job.chains
        lent = not others and chain.copies == 1 and self._deepest.get(chain.sequence, [None])[0] == job.source
        if lent:
            self._remarks.notes.append(f"{job.source}: used as the alignment of a FASTA record, not as a job itself.")
        return lent

    def nearest(self, sequence: str) -> str:
        """A sentence on the most similar query, or nothing if there are no alignments."""
        if not self._files:
            return ""
        self._index = self._index or QueryIndex(self._files)
        query = next(iter(self._index.similar(sequence) or self._files))
        return f" The nearest is {self._files[query][0]}: {difference(sequence, query)}."

    def _offer(self, path: Path, chains: Sequence[JobChain]) -> None:
        for chain in chains:
            if chain.alignment is None:
                continue
            self._files[chain.sequence].append(path)
            held = self._deepest.get(chain.sequence)
            if chain.sequence in self._wanted and (held is None or len(chain.alignment.rows) > len(held[1].rows)):
                self._deepest[chain.sequence] = path, chain.alignment


def _place(job: Job) -> str:
    return str(job.source) if job.line is None else f"{job.source}, line {job.line}"
