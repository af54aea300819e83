"""What `train` or `predict` would read from a path, and what they would refuse."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.index import ChainEntry, Index, index_of
from foldspeed.data.jobs import Jobs, collect_jobs, read_jobs
from foldspeed.data.library import ALIGNMENTS, sources
from foldspeed.data.names import distinct_names, safe_name
from foldspeed.data.structure import NoProtein
from foldspeed.data.training import Matching, Structures, TrainingSet, Verdict, nothing_matches
from foldspeed.files import AnyPath


class ProteinSummary(NamedTuple):
    sequence: str
    copies: int
    msa_rows: int


class JobSummary(NamedTuple):
    name: str
    chains: list[ProteinSummary]


@dataclass
class Survey(Remarks):
    """All that could be read, whether or not it can be used. `chains` tells what `train` would do with each."""

    jobs: list[JobSummary] = field(default_factory=list)
    structures: Structures = ()
    chains: list[Verdict] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """The object that `foldspeed check --json` prints."""

        def described(chains: Sequence[ChainEntry]) -> list[dict[str, Any]]:
            return [{"id": x.id, "sequence": x.sequence, "resolved": x.resolved} for x in chains]

        verdicts = [{"file": x.structure, "chain": x.id, "used": x.is_used, "reason": x.reason} for x in self.chains]
        return {
            "jobs": [{"name": name, "chains": [x._asdict() for x in chains]} for name, chains in self.jobs],
            "structures": [{"name": stem_of(path), "chains": described(x)} for path, x in self.structures],
            "problems": [
                {"file": x.file, "message": f"line {x.line}: {x.message}" if x.line else x.message}
                for x in self.problems
            ],
        } | ({"training": verdicts} if verdicts else {})


def survey(input: AnyPath, alignments: AnyPath | None = None, single_sequence: bool = False) -> Survey:
    """Read a file or a folder. A folder with a structure anywhere in it is read as `train` reads it."""
    path, found = Path(input), TrainingSet()
    kinds = [Kind.FASTA, *ALIGNMENTS, Kind.STRUCTURE]
    files = find_files(path, kinds, found, recursive=True) if is_folder(path) else [str(path)]
    if not any(kind_of(x) is Kind.STRUCTURE for x in files):
        jobs = read_jobs(path, alignments)
        return Survey(_summaries(jobs), notes=jobs.notes, problems=jobs.problems)
    if not is_folder(path):
        structures = list(Index().structures(files, found))
        return Survey([], structures, problems=found.problems + [NoProtein.of(x) for x, y in structures if not y])

    others = [x for x in files if kind_of(x) is not Kind.FASTA]
    with index_of(path) as index:
        Matching(index, found, single_sequence=single_sequence).take(path, others, alignments)
    has_sequences = len(others) < len(files)
    listed = _with_sequences(path, files, alignments, found) if has_sequences else _of_alignments(found)
    if not found.examples:
        problem = nothing_matches(
            path, TrainingSet(chains=found.chains, structures=found.structures, alignments=found.alignments)
        )
        # Structures alone may be meant as templates, and beside a FASTA file they may be results.
        if found.alignments and not has_sequences:
            found.problems.append(problem)
        else:
            found.notes.append(str(problem))
    return Survey(listed, found.structures, found.chains, notes=found.notes, problems=found.problems)


def _with_sequences(folder: Path, files: Sequence[str], alignments: AnyPath | None, found: Remarks) -> list[JobSummary]:
    collect_jobs(sources(x for x in files if kind_of(x) is not Kind.STRUCTURE), alignments, jobs := Jobs())
    found.problems = list({str(x): x for x in (*jobs.problems, *found.problems)}.values())
    found.notes += [
        *jobs.notes,
        f"{folder}: it holds structures, so it is read as `train` reads it, with its subfolders. `predict` reads no "
        "subfolder: check a FASTA file by name to see what that would do.",
    ]
    return _summaries(jobs)


def _of_alignments(found: TrainingSet) -> list[JobSummary]:
    """From the index, since the alignments of a large set would not fit in memory."""
    names = distinct_names([safe_name(Path(x[0]).name if x[1:] else stem_of(x[0])) for x, _ in found.alignments])
    proteins = ([ProteinSummary(x.query, x.copies, x.depth) for x in entries] for _, entries in found.alignments)
    return list(map(JobSummary, names, proteins))


def _summaries(jobs: Jobs) -> list[JobSummary]:
    ordered = sorted([*jobs.jobs, *jobs.refused], key=lambda job: (job.source.parts, job.line or 0))
    return [
        JobSummary(job.name, [ProteinSummary(x.sequence, x.copies, x.depth) for x in job.chains]) for job in ordered
    ]
