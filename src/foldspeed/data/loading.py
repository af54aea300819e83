"""One batch from files that the caller names, for a loop of their own."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from foldspeed.config import LEAST_PLDDT, Config
from foldspeed.data.a3m import query_of, read_alignment
from foldspeed.data.examples import confident
from foldspeed.data.index import Index
from foldspeed.data.matching import CA, QueryIndex, difference, lay_same_protein
from foldspeed.data.structure import read_structure
from foldspeed.data.templates import read_templates
from foldspeed.data.training import Matching, TrainingSet, nothing_matches
from foldspeed.errors import InputError, SettingError, raise_problems
from foldspeed.files import AnyPath
from foldspeed.protein.records import Chain

if TYPE_CHECKING:
    from foldspeed.features import Batch, Evidence


def load_example(
    structure_path: AnyPath,
    alignment_path: AnyPath,
    config: Config,
    seed: int = 0,
    *,
    chain: str | Sequence[str] | None = None,
    templates: Sequence[AnyPath] = (),
    step: int = 0,
    index: int = 0,
    recycles: int | None = None,
) -> "Batch":
    """The features and labels of the chain that matches the alignment. A template that is not used gets a warning.

    The multimer takes all the chains of the file, or those in `chain`. Their alignments are in a folder, or in the A3M
    file of a complex.
    """
    from foldspeed.features import complex_training_features, training_features, unique_rows

    if templates and (config.templates is None or not config.features.templates):
        raise SettingError(f"{config.name} reads no templates. Leave them out, or use a preset such as model_1.")
    ids, draw = [chain] if isinstance(chain, str) else chain, {"seed": seed, "step": step, "index": index}

    def laid(query: str) -> list[Chain]:
        found = read_templates(templates, query, config.features.templates)
        for reason in found.passed_over:
            warnings.warn(reason, stacklevel=3)
        return found.chains

    if config.multimer:
        (example,) = _complex(Path(structure_path), ids, Path(alignment_path)).examples

        def evidence(sequence: str) -> "Evidence":
            return example.evidence(sequence)._replace(templates=laid(sequence))

        return complex_training_features(example.truth(), evidence, config.features, recycles=recycles, **draw)
    query = query_of(alignment := read_alignment(alignment_path))
    truth, rows = _matching_chain(structure_path, ids, query, alignment_path), unique_rows(alignment)
    truth = confident(truth, LEAST_PLDDT)
    return training_features(truth, rows, config.features, templates=laid(query), recycles=recycles, **draw)


def _check_ids(path: AnyPath, wanted: Sequence[str] | None, ids: Sequence[str]) -> None:
    for name in wanted or ():
        if name not in ids:
            raise InputError(path, f"There is no protein chain {name!r}. Choose one of: {', '.join(ids)}.")


def _complex(path: Path, ids: Sequence[str] | None, alignments: Path) -> TrainingSet:
    matching = Matching(Index(), found := TrainingSet(), multimer=True)
    matching.offer_all(alignments)
    structures = list(matching.index.structures([path], found))
    raise_problems(found.problems)
    _check_ids(path, ids, [x.id for x in structures[0][1]])
    matching.match([(str(path), [x for x in structures[0][1] if not ids or x.id in ids])])
    if not found.examples:
        raise nothing_matches(path, found)
    for left in (x for x in found.chains if not x.is_used):
        warnings.warn(str(left), stacklevel=3)
    return found


def _matching_chain(path: AnyPath, ids: Sequence[str] | None, query: str, alignment_path: AnyPath) -> Chain:
    """An exact match if there is one, and among equals the first with the most resolved residues."""
    every = read_structure(path)
    _check_ids(path, ids, [chain.id for chain in every])
    chains = [chain for chain in every if not ids or chain.id in ids]
    exact = [chain for chain in chains if chain.sequence == query]
    if matches := exact or [laid for chain in chains if (laid := lay_same_protein(chain, query))]:
        return max(matches, key=lambda chain: float(chain.mask[:, CA].sum()))
    by_sequence = {chain.sequence: chain for chain in reversed(chains)}
    nearest = by_sequence[next(iter(QueryIndex(by_sequence).similar(query)), chains[0].sequence)]
    raise InputError(
        path,
        f"{alignment_path} is the alignment of another protein. In chain {nearest.id}, "
        f"{difference(nearest.sequence, query)}. Give an alignment of this chain's own sequence.",
    )
