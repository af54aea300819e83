"""A run's examples, with alignments and templates from wherever `predict` could take them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from foldspeed.data import JobChain, TrainingSet
from foldspeed.data.a3m import a3m_text, read_alignment
from foldspeed.data.candidates import Candidates
from foldspeed.data.examples import Member
from foldspeed.data.folders import stem_of
from foldspeed.data.hits import file_of_hit, hits_in
from foldspeed.data.index import Index
from foldspeed.data.training import Matching
from foldspeed.errors import SettingError, raise_problems
from foldspeed.files import write_text
from foldspeed.predict.preparing import Sources
from foldspeed.predict.settings import Settings
from foldspeed.train.selection import Selection, select
from foldspeed.train.settings import Plan

log = logging.getLogger(__name__)

_SEQUENCES_AT_ONCE = 20


def gather(
    data: Path, out: Path, plan: Plan, index: Index, before: Mapping[str, str] | None = None
) -> tuple[TrainingSet, Selection]:
    """What searches find is kept in `out`/alignments, so that none is made twice. `before` is as in `select`."""
    own, shared = plan.run.dataset, {x.name for x in fields(Settings)}
    sources = Sources(Settings(**{name: x for name, x in asdict(own).items() if name in shared}))
    wants_templates = bool(own.templates or own.pdb_hit_file or own.search_templates)
    if wants_templates and not (plan.config.templates and plan.config.features.templates):
        raise SettingError(f"{plan.config.name} reads no templates. Leave them out, or start from model 1 or 2.")
    sources.check_templates(bool(own.templates))
    found = TrainingSet()

    def check() -> None:
        if not own.skip_unreadable:
            raise_problems(found.problems, "To train on the rest, pass --skip-unreadable.")

    def search(groups: list[list[str]]) -> list[Path]:
        check()
        return searches.alignments(groups, plan.config.multimer)

    searches, is_alone = _Searches(sources, out / "alignments"), own.msa_mode == "single_sequence"
    matching = Matching(
        index, found, plan.config.multimer, is_alone, own.least_plddt, search if sources.searcher else None
    )
    matching.keeps_unaligned = own.keep_unaligned
    matching.read(data, out, own.alignments)
    check()
    found.notes[:0] = [f"{problem} It is left out." for problem in found.problems]
    selection = select(found.examples, plan.run, index, before)
    if wants_templates:
        used = {*selection.training}
        held_out = {x.digest for i, example in enumerate(found.examples) if i not in used for x in example.members}
        candidates = Candidates(index, found, own.max_template_hits, own.template_identity, held_out)
        _add_templates(found, candidates, searches, out)
    return found, replace(selection, examples=found.examples)


@dataclass
class _Searches:
    sources: Sources
    folder: Path

    def path(self, *sequences: str) -> Path:
        settings = self.sources.settings
        key = [settings.server and settings.msa_mode, settings.database and Path(settings.database).name, *sequences]
        return self.folder / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:20]}.a3m"

    def alignments(self, groups: Sequence[Sequence[str]], multimer: bool) -> list[Path]:
        searcher, server = self.sources.searcher, self.sources.server
        sequences = list(dict.fromkeys(x for group in groups for x in group))
        if new := [x for x in sequences if not self.path(x).exists()]:
            log.info(f"Proteins with no alignment, which are searched for: {len(new):,}.")
            self.folder.mkdir(exist_ok=True)
        for some in (new[i : i + _SEQUENCES_AT_ONCE] for i in range(0, len(new), _SEQUENCES_AT_ONCE)):
            for sequence, (alignment, hits) in zip(some, searcher.search(some) if searcher else (), strict=True):
                if hits:
                    write_text(self.path(sequence).with_suffix(".m8"), hits)
                write_text(self.path(sequence), a3m_text([JobChain(sequence, 1, alignment)]))
        complexes = list(dict.fromkeys(tuple(sorted(x)) for x in groups if multimer and server and len(x) > 1))
        for group in complexes:
            if server and not self.path(*group).exists():
                pairs = zip(group, server.pair(group), strict=True)
                chains = [JobChain(x, 1, read_alignment(self.path(x)), paired) for x, paired in pairs]
                write_text(self.path(*group), a3m_text(chains))
        return [*map(self.path, sequences), *(self.path(*x) for x in complexes)]

    def hits(self, sequence: str) -> list[tuple[Path, str]]:
        settings, server, table = self.sources.settings, self.sources.server, self.path(sequence).with_suffix(".m8")
        if not (settings.search_templates and server and table.exists()):
            return []
        folder = server.structures(names := hits_in(table.read_text())[: settings.max_template_hits])
        return [file_of_hit(folder, name) for name in names]


def _add_templates(found: TrainingSet, candidates: Candidates, searches: _Searches, out: Path) -> None:
    settings, hits = searches.sources.settings, dict[str, list[tuple[Path, str]]]()
    listed = searches.sources.hits

    def of_table(structure: str, member: Member) -> list[tuple[Path, str]]:
        stems = [stem_of(x) for x in (structure, *(member.alignment.source[:1] if member.alignment else ()))]
        names = next((listed[x] for x in (f"{stems[0]}_{member.id}", *stems[::-1]) if x in listed), [])
        return [file_of_hit(Path(settings.local_pdb_path or ""), x) for x in names[: settings.max_template_hits]]

    for example in found.examples:
        for x in example.members:
            if not hits.get(x.sequence):
                hits[x.sequence] = of_table(example.structure, x) if listed else searches.hits(x.sequence)
    candidates.find(settings.templates, hits, settings.max_template_date, out)
    found.examples = [candidates.given_to(x) for x in found.examples]
    counts = [len(x.templates) for example in found.examples for x in example.members]
    told = f"Chains with templates: {sum(map(bool, counts)):,} of {len(counts):,}. None is its own, or is held out."
    log.log(logging.INFO if any(counts) else logging.WARNING, told)
