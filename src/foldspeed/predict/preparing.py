"""From a job as it was read to one that can be folded: its alignments, its templates and where it starts from."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from foldspeed.data import Job, JobChain, Templates, read_structure, read_templates
from foldspeed.data.database import Database
from foldspeed.data.folders import Kind, kind_of
from foldspeed.data.hits import file_of_hit, hits_in, read_hits
from foldspeed.data.server import MODES, Server
from foldspeed.errors import FoldspeedError, InputError, SettingError
from foldspeed.features import single_sequence
from foldspeed.features.pairing import pair_by_species
from foldspeed.files import digest
from foldspeed.predict.folding import Query
from foldspeed.predict.settings import Settings
from foldspeed.protein.records import Alignment

_T = TypeVar("_T")
_TEMPLATES = 4
_CHOICES = (
    "Bring one as the input or with --alignments; search a FASTA file of yours with --database; send the sequence to "
    "ColabFold's public server with --msa-mode mmseqs2_uniref_env; or fold it alone, which is much less accurate, with "
    "--msa-mode single_sequence."
)


class Sources:
    """Making it, `check` and `digest` read only the user's files. `query` may search."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.server = settings, None
        if url := settings.server:
            contact, is_complete = os.environ.get("FOLDSPEED_CONTACT", ""), settings.pair_strategy == "complete"
            self.server = Server(url, settings.msa_mode or MODES[0], is_complete, settings.msa_timeout, contact)
        self.searcher = self.server or (Database(Path(settings.database)) if settings.database else None)
        self.hits = read_hits(settings.pdb_hit_file) if settings.pdb_hit_file else {}
        if settings.local_pdb_path and not Path(settings.local_pdb_path).is_dir():
            raise InputError(
                settings.local_pdb_path, "There is no such folder. Name the one with the hits' structures."
            )
        self._digests: dict[Path, str] = {}

    def check_templates(self, has_own: bool) -> None:
        if self.settings.search_templates and not (has_own or self.server or self.hits):
            raise SettingError(
                "--templates needs a source, and no sequence is sent unasked. Give --custom-template-path, or "
                "--pdb-hit-file with --local-pdb-path, or --msa-mode mmseqs2_uniref_env to ask the public server."
            )

    def may_have_templates(self, job: Job) -> bool:
        return bool(self._own_templates(job) or self.hits or self.settings.search_templates)

    def _own_templates(self, job: Job) -> list[Path]:
        given = self.settings.templates
        paths = [given] if isinstance(given, str | os.PathLike) else given
        return [Path(path) for path in (*paths, job.templates) if path]

    def check(self, job: Job) -> None:
        if not self.searcher and self.settings.msa_mode != "single_sequence":
            for number, chain in enumerate(job.chains, 1):
                if chain.alignment is None:
                    whose = job.name if len(job.chains) == 1 else f"Protein {number} of {job.name}"
                    raise InputError(job.source, f"{whose} has no alignment. {_CHOICES}", job.line)
        if self.settings.relaxed and any("X" in chain.sequence for chain in job.chains):
            message = f"{job.name} has an unknown residue (X), which cannot be relaxed. Replace it, or do not relax."
            raise InputError(job.source, message, job.line)
        for path in self._own_templates(job):
            self._digest_of_templates(path)
        self._guess(job)

    def _digest_of_templates(self, path: Path) -> str:
        if path not in self._digests:
            read_templates(path, "G")  # It raises if they cannot be read.
            files = sorted(x for x in path.rglob("*") if x.is_file() and kind_of(x)) if path.is_dir() else [path]
            self._digests[path] = " ".join(map(digest, files))
        return self._digests[path]

    def digest(self, job: Job, weights: Sequence[str]) -> str:
        """Of all that the results depend on, but for what a search would find."""
        described = [weights, job.order, [x.sequence for x in job.chains], self.settings.of_the_results(), self.hits]
        described += map(self._digest_of_templates, self._own_templates(job))
        state = hashlib.sha256(json.dumps(described, default=str).encode())
        chains = () if self.settings.msa_mode == "single_sequence" else job.chains
        for x in (x for chain in chains for x in (chain.alignment, chain.paired, chain.with_species) if x):
            state.update(x.rows.tobytes() + x.deletions.tobytes())
        state.update(b"" if (guess := self._guess(job)) is None else guess.tobytes())
        return state.hexdigest()

    def query(self, job: Job) -> tuple[Query, list[JobChain], list[Templates]]:
        """-> also its chains as its A3M file should have them, and the report on the templates of each."""
        settings, chains, hits = self.settings, list(job.chains), dict[str, str]()
        if settings.msa_mode == "single_sequence":
            chains = [JobChain(x.sequence, x.copies, single_sequence(x.sequence)) for x in chains]
        elif self.searcher and (bare := [x.sequence for x in chains if x.alignment is None]):
            found = dict(zip(bare, self.searcher.search(bare), strict=True))
            chains = [replace(x, alignment=found[x.sequence][0]) if x.sequence in found else x for x in chains]
            hits = {sequence: table for sequence, (_, table) in found.items()}
        own = [x.alignment or single_sequence(x.sequence) for x in chains]
        paired = self._paired(job, chains, own) if len(chains) > 1 and settings.pair_mode != "unpaired" else None
        if paired and settings.pair_mode == "paired":
            if len(paired[0].rows) == 1 and any(len(x.rows) > 1 for x in own):
                raise FoldspeedError(
                    "No rows pair, so --pair-mode paired would leave no alignment. Leave the flag out."
                )
            own = [single_sequence(x.sequence) for x in chains]
        chains = [replace(x, alignment=own[i], paired=paired[i] if paired else None) for i, x in enumerate(chains)]
        templates = [self._templates(job, i, hits.get(x.sequence)) for i, x in enumerate(chains)]
        return Query(own, job.order, paired, [x.chains for x in templates], self._guess(job)), chains, templates

    def _paired(self, job: Job, chains: Sequence[JobChain], own: Sequence[Alignment]) -> list[Alignment]:
        if all(given := [x.paired for x in chains]):
            return [x for x in given if x]
        if self.server and not all(x.alignment for x in job.chains):
            return self.server.pair([x.sequence for x in chains])
        with_species = [x.with_species or y for x, y in zip(chains, own, strict=True)]
        return pair_by_species(with_species, sorted(job.order), self.settings.pair_strategy == "complete")

    def _templates(self, job: Job, number: int, table: str | None) -> Templates:
        settings, hits, notes = self.settings, [], []
        if settings.local_pdb_path:
            names = [*dict.fromkeys(x for query in (job.name, str(101 + number)) for x in self.hits.get(query, ()))]
            hits = [file_of_hit(Path(settings.local_pdb_path), x) for x in names[: settings.max_template_hits]]
        elif settings.search_templates and self.server and table is None:
            notes.append("none were asked of the server, as this protein came with its alignment.")
        elif settings.search_templates and self.server and table:
            folder = self.server.structures(names := hits_in(table)[: settings.max_template_hits])
            hits = [file_of_hit(folder, name) for name in names]
        sequence, until = job.chains[number].sequence, settings.max_template_date
        found = read_templates(self._own_templates(job), sequence, _TEMPLATES, hits, until)
        found.passed_over += notes + ["none fits, so it goes on without."] * (
            self.may_have_templates(job) > len(found.chains)
        )
        return found

    def _guess(self, job: Job) -> np.ndarray | None:
        if not (given := self.settings.initial_guess):
            return None
        if given is True and kind_of(job.source) is not Kind.STRUCTURE:
            raise InputError(job.source, "--initial-guess with no file needs a structure as the input. Name a file.")
        chains = read_structure(path := job.source if given is True else given)
        found, wanted = [len(x.sequence) for x in chains], [len(job.chains[i].sequence) for i in job.order]
        if found not in (wanted, [sum(wanted)]):  # Designs often come as one chain, and with another sequence.
            message = f"The lengths of its chains are {found[:9]}, but those of {job.name} are {wanted[:9]}."
            raise InputError(path, f"{message} Give a structure of the same chains, in the same order.")
        return np.concatenate([x.positions for x in chains])


def ahead(tasks: Iterable[Callable[[], _T]]) -> Iterator["Future[_T]"]:
    """One task runs while the caller uses the result of the one before. Ctrl-C does not wait for it."""

    def run(task: Callable[[], _T], future: "Future[_T]", before: "Future[_T] | None") -> None:
        try:
            if before:
                before.exception()
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    last = None
    for task in tasks:
        future: Future[_T] = Future()
        threading.Thread(target=run, args=(task, future, last), daemon=True).start()
        if last:
            yield last
        last = future
    if last:
        yield last
