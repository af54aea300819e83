"""The templates that each protein of a training set may draw from. None is that protein itself, which is the answer."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foldspeed.data.examples import Example
from foldspeed.data.folders import Remarks
from foldspeed.data.index import ChainEntry, Index
from foldspeed.data.matching import places_on
from foldspeed.data.similarity import Words, are_nearly_one, identity
from foldspeed.data.templates import is_too_late, template_files
from foldspeed.files import AnyPath

_RELATED = 0.1  # Identity. The score of the alignment decides again when a template is read.
_SHORT, _SHARED_WORDS = 50, 0.1  # Two longer chains with fewer of their words in common are not one protein.
_Offered = tuple[str, ChainEntry]


@dataclass
class Candidates:
    """A template is less identical than `most_identity`, and its digest is not among the `barred`."""

    index: Index
    remarks: Remarks
    most: int
    most_identity: float
    barred: Collection[str]

    def __post_init__(self) -> None:
        self._by_query: dict[str, list[list[str]]] = {}
        self._real = functools.cache(os.path.realpath)

    def find(
        self,
        own: AnyPath | Sequence[AnyPath],
        hits: Mapping[str, Sequence[tuple[Path, str]]],
        until: str | None,
        without: Path,
    ) -> None:
        """For each query in `hits`: among the chains that a search found for it, and among the `own` files."""
        passed_over, of_folders = Remarks(notes=self.remarks.notes), Remarks()
        named = dict(template_files(own, of_folders, without))
        chains = dict(
            self.index.structures(dict.fromkeys([*named, *(x for y in hits.values() for x, _ in y)]), passed_over)
        )
        chains = {path: [x for x in some if x.digest not in self.barred] for path, some in chains.items()}
        for problem in (*of_folders.problems, *passed_over.problems):
            if named.get(Path(problem.file)):
                raise problem
            self.remarks.notes.append(f"{problem} It was passed over as a template.")
        inputs = [
            f"{self.most} {self.most_identity} {until}",
            *(f"{path} {x.digest}" for path, some in chains.items() for x in some),
        ]
        inputs += [*map(str, named), *(f"{query} {found}" for query, found in hits.items())]

        def work() -> dict[str, list[list[str]]]:
            offered = sorted(((str(x), y) for x in named for y in chains.get(str(x), ())), key=lambda x: x[1].resolved)
            best = {x[1].sequence: x for x in offered if x[1].resolved}
            words, is_late, table = Words(best), functools.cache(is_too_late), {}
            for query, found in hits.items():
                of_hits = ((str(x), y) for x, name in found for y in chains.get(str(x), ()) if y.id == name)
                pool = [*(x for x in of_hits if not is_late(Path(x[0]), until)), *self._like(query, words, best)]
                others = (x for x in dict.fromkeys(pool) if not _is_itself(x[1], query, words, self.most_identity))
                table[query] = [[path, x.id, x.digest] for path, x in others][: self.most]
            return table

        self._by_query = self.index.remembered("templates", inputs, work)

    def _like(self, query: str, words: Words, best: Mapping[str, _Offered]) -> Iterable[_Offered]:
        numbers = dict.fromkeys(x for ranking in words.neighbours(query) for x in ranking[: self.most + 5].tolist())
        scored = sorted((-identity(query, words.sequences[x]), words.sequences[x]) for x in numbers)
        return (best[sequence] for score, sequence in scored if -score >= _RELATED)

    def given_to(self, example: Example) -> Example:
        def of(query: str) -> Iterator[tuple[str, str, str]]:
            for path, chain, digest in self._by_query[query]:
                if self._real(path) != self._real(example.structure):
                    yield path, chain, digest

        return example._replace(members=tuple(x._replace(templates=tuple(of(x.sequence))) for x in example.members))


def _is_itself(chain: ChainEntry, query: str, words: Words, least: float) -> bool:
    if are_nearly_one(chain.sequence, query, least):
        return True
    shorter, shared = min(len(query), len(chain.sequence)), np.intersect1d(words.of(query), words.of(chain.sequence))
    may_be = shorter < _SHORT or len(shared) > _SHARED_WORDS * shorter
    return may_be and places_on(chain.sequence, chain.trace, query) is not None
