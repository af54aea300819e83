"""One training example: a chain and the alignment of its sequence."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foldspeed.config import Config
from foldspeed.data.a3m import query_of, read_alignment
from foldspeed.data.matching import CA, QueryIndex, difference, lay_same_protein
from foldspeed.data.structure import read_structure
from foldspeed.data.templates import read_templates
from foldspeed.data.text import AnyPath
from foldspeed.errors import InputError, SettingError
from foldspeed.protein.records import Alignment, Chain

if TYPE_CHECKING:
    from foldspeed.features import Batch

_CACHED = 16  # Examples.


@dataclass(frozen=True)
class Example:
    name: str
    sequence: str  # The alignment's query.
    structure_path: Path
    chain_id: str
    alignment_path: Path
    rows: int  # Of the alignment.
    digests: tuple[str, str]  # Of the chain and of the alignment, when they were matched.
    # Shared by the examples of a set, with the most recently used last.
    cache: dict[tuple[str, str], tuple[Chain, Alignment]] = field(default_factory=dict, repr=False, compare=False)

    def load(self) -> tuple[Chain, Alignment]:
        """The chain on the query's columns, and the alignment without repeated rows. Do not change their arrays."""
        loaded = self.cache.pop(self.digests, None) or self._read()
        self.cache[self.digests] = loaded
        if len(self.cache) > _CACHED:
            del self.cache[next(iter(self.cache))]
        return loaded

    def _read(self) -> tuple[Chain, Alignment]:
        from foldspeed.features import unique_rows

        changed = "The file has changed since the training set was read. Put it back, or start again."
        alignment = read_alignment(self.alignment_path)
        if alignment_digest(alignment) != self.digests[1]:
            raise InputError(self.alignment_path, changed)
        for chain in read_structure(self.structure_path):
            laid = lay_same_protein(chain, self.sequence) if chain.id == self.chain_id else None
            if laid and chain_digest(laid) == self.digests[0]:
                return laid, unique_rows(alignment)
        raise InputError(self.structure_path, changed)


def chain_digest(chain: Chain) -> str:
    return _digest(f"{chain.id} {chain.sequence} {chain.resolution}", chain.positions, chain.mask)


def alignment_digest(alignment: Alignment) -> str:
    return _digest(str(alignment.rows.shape), alignment.rows, alignment.deletions)


def load_example(
    structure_path: AnyPath,
    alignment_path: AnyPath,
    config: Config,
    seed: int = 0,
    *,
    chain: str | None = None,
    templates: Sequence[AnyPath] = (),
    step: int = 0,
    index: int = 0,
    recycles: int | None = None,
) -> "Batch":
    """The features and labels of the chain that matches the alignment. A template that is not used gets a warning."""
    from foldspeed.features import training_features, unique_rows

    if templates and (config.templates is None or not config.features.templates):
        raise SettingError(f"{config.name} reads no templates. Leave them out, or use a preset such as model_1.")
    alignment = read_alignment(alignment_path)
    query = query_of(alignment)
    truth = _matching_chain(structure_path, chain, query, alignment_path)
    found = read_templates(templates, query, config.features.templates)
    for reason in found.passed_over:
        warnings.warn(reason, stacklevel=2)
    return training_features(
        truth,
        unique_rows(alignment),
        config.features,
        templates=found.chains,
        seed=seed,
        step=step,
        index=index,
        recycles=recycles,
    )


def _matching_chain(path: AnyPath, chain_id: str | None, query: str, alignment_path: AnyPath) -> Chain:
    """An exact match if there is one, and among equals the first with the most resolved residues."""
    every = read_structure(path)
    chains = [chain for chain in every if chain_id in (None, chain.id)]
    if not chains:
        ids = ", ".join(chain.id for chain in every)
        raise InputError(path, f"There is no protein chain {chain_id!r}. Choose one of: {ids}.")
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


def _digest(label: str, *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(label.encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
