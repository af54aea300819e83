"""What `train` or `predict` would read from a path, and what they would refuse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foldspeed.data.folders import Kind, Remarks, find_files, is_folder, kind_of, stem_of
from foldspeed.data.jobs import Job, Jobs, collect_jobs, read_jobs
from foldspeed.data.matching import CA
from foldspeed.data.text import AnyPath
from foldspeed.data.training import TrainingSet, match, nothing_matches, read_alignments, read_structures
from foldspeed.protein.records import Alignment, Chain


class ChainSummary(NamedTuple):
    id: str
    sequence: str
    resolved: int  # Residues with a Cα.


class StructureSummary(NamedTuple):
    name: str
    chains: list[ChainSummary]


@dataclass
class Survey(Remarks):
    """All that could be read, whether or not it can be used. `examples` names what `train` would learn from."""

    jobs: list[Job] = field(default_factory=list)
    structures: list[StructureSummary] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """The object that `foldspeed check --json` prints."""
        return {
            "jobs": [
                {
                    "name": job.name,
                    "chains": [
                        {
                            "sequence": chain.sequence,
                            "copies": chain.copies,
                            "msa_rows": chain.depth,
                        }
                        for chain in job.chains
                    ],
                }
                for job in self.jobs
            ],
            "structures": [
                {"name": name, "chains": [chain._asdict() for chain in chains]} for name, chains in self.structures
            ],
            "problems": [
                {
                    "file": problem.file,
                    "message": f"line {problem.line}: {problem.message}" if problem.line else problem.message,
                }
                for problem in self.problems
            ],
        }


def survey(input: AnyPath, alignments: AnyPath | None = None) -> Survey:
    """Read a file or a folder. A folder with a structure anywhere in it is read as `train` reads it."""
    path, listing = Path(input), Remarks()
    files = (
        find_files(path, [Kind.FASTA, Kind.A3M, Kind.STRUCTURE], listing, recursive=True) if is_folder(path) else [path]
    )
    kinds = [kind_of(file) for file in files]
    if Kind.STRUCTURE not in kinds:
        jobs = read_jobs(path, alignments)
        return Survey(_in_order(jobs), notes=jobs.notes, problems=jobs.problems)

    # All three write to the same notes and problems.
    jobs = Jobs(notes=listing.notes, problems=listing.problems)
    training = TrainingSet(notes=listing.notes, problems=listing.problems)
    collect_jobs({file: [file] for file in files if kind_of(file) is not Kind.STRUCTURE}, alignments, jobs)
    found = Survey(_in_order(jobs), notes=listing.notes, problems=listing.problems)
    structures = _summarised(read_structures(files, found), found.structures)
    if not is_folder(path):
        list(structures)
        return found

    if Kind.FASTA in kinds:
        found.notes.append(
            f"{path}: it holds structures, so it is read as `train` reads it, with its subfolders. `predict` reads no "
            "subfolder: check a FASTA file by name to see what that would do."
        )
    match(structures, _alignments(files, found.jobs), training)
    found.examples = [example.name for example in training.examples]
    if not training.examples:
        problem = nothing_matches(path, files, Remarks(notes=found.notes))
        # Structures alone may be meant as templates, and beside a FASTA file they may be results.
        if Kind.A3M in kinds and Kind.FASTA not in kinds:
            found.problems.append(problem)
        else:
            found.notes.append(str(problem))
    return found


def _in_order(jobs: Jobs) -> list[Job]:
    return sorted([*jobs.jobs, *jobs.refused], key=lambda job: (job.source.parts, job.line or 0))


def _alignments(files: Iterable[Path], jobs: Iterable[Job]) -> Iterator[tuple[Path, Alignment]]:
    """The alignments that `train` would take. Those of jobs are in memory, and faults have been reported with them."""
    read = {job.source: job.chains for job in jobs}
    for path in files:
        if kind_of(path) is Kind.A3M:
            chains = read.get(path, ())
            if len(chains) == 1 and chains[0].alignment:
                yield path, chains[0].alignment
            else:
                yield from read_alignments([path], Remarks())


def _summarised(
    structures: Iterable[tuple[Path, list[Chain]]], summaries: list[StructureSummary]
) -> Iterator[tuple[Path, list[Chain]]]:
    """Pass the structures on one at a time, so that their coordinates are never all in memory."""
    for path, chains in structures:
        summary = [ChainSummary(chain.id, chain.sequence, int(chain.mask[:, CA].sum())) for chain in chains]
        summaries.append(StructureSummary(stem_of(path), summary))
        yield path, chains
