"""Whole examples, for prediction and for training, and the seeds that their random choices come from."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
import torch

from foldspeed.config import FeatureConfig
from foldspeed.errors import SettingError
from foldspeed.features.alignments import take_rows
from foldspeed.features.batch import Batch
from foldspeed.features.chains import labels, query_features, template_features
from foldspeed.features.msa import msa_features
from foldspeed.features.sampling import sample_crop, sample_msa, surviving_rows
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ATOMS, GAP, encode

_BETWEEN_CHAINS = 200


class _Stream(IntEnum):
    """Keeps generators apart that share a seed."""

    PREDICTION = 0
    STEP = 1
    EXAMPLE = 2


def prediction_features(
    alignment: Alignment,
    config: FeatureConfig,
    *,
    templates: Sequence[Chain] = (),
    seed: int = 0,
    recycles: int | None = None,
) -> Batch:
    """The model's input for the whole query, with the MSA sampled and masked afresh for each pass.

    `recycles` is `config.recycles` unless given. More recycles leave the earlier passes as they were.
    """
    recycles = config.recycles if recycles is None else recycles
    _check_settings(config, seed=seed, recycles=recycles)
    _check_alignment(alignment)
    query, templates = alignment.rows[0], templates[: config.templates]
    _check_query(query, templates)

    rng = _generator(seed, _Stream.PREDICTION)
    samples = [sample_msa(alignment, config, rng) for _ in range(recycles + 1)]
    return query_features(query) | msa_features(alignment, samples) | template_features(templates)


def complex_features(lengths: Sequence[int], order: Sequence[int], query: np.ndarray, multimer: bool) -> Batch:
    """Of the query alone. `lengths` is of the distinct proteins, and `order` has the protein of each chain.

    A monomer model is told of the chains by a gap in the numbering.
    """
    sizes, batch = torch.tensor([lengths[protein] for protein in order]), query_features(query)
    copies = [order[: chain + 1].count(protein) for chain, protein in enumerate(order)]
    chains = torch.arange(len(order)).repeat_interleave(sizes)
    if not multimer:
        return batch | {"residue_index": batch["residue_index"] + _BETWEEN_CHAINS * chains, "asym_id": chains + 1}
    return batch | {
        "residue_index": batch["residue_index"] - (sizes.cumsum(0) - sizes)[chains],
        "target_feat": batch["target_feat"][:, 1:].contiguous(),
        "asym_id": chains + 1,
        "entity_id": torch.tensor(order)[chains] + 1,
        "sym_id": torch.tensor(copies)[chains],
    }


def msa_samples(alignment: Alignment, config: FeatureConfig, seed: int, multimer: bool = False) -> Iterator[Batch]:
    """The MSA features of one pass after another, as `prediction_features` draws them."""
    _check_settings(config, seed=seed)
    _check_alignment(alignment)
    rng = _generator(seed, _Stream.PREDICTION)
    while True:
        yield msa_features(alignment, [sample_msa(alignment, config, rng)], multimer=multimer)


def training_features(
    truth: Chain,
    alignment: Alignment,
    config: FeatureConfig,
    *,
    templates: Sequence[Chain] = (),
    seed: int = 0,
    step: int = 0,
    index: int = 0,
    recycles: int | None = None,
) -> Batch:
    """The model's input and the labels, for a crop of the chain. `index` is the example's place in the global batch.

    Blocks of rows are deleted once for all passes, which keeps their shapes equal.
    """
    clamped, recycles, rng = training_draws(config, seed, step, index, recycles)
    _check_alignment(alignment)
    _check_chain(truth, "The structure", alignment.rows.shape[1])
    query, templates = encode(truth.sequence), templates[: config.templates]
    _check_query(query, templates)

    window = sample_crop(truth, config.crop, rng)
    if config.block_deletion:
        alignment = take_rows(alignment, surviving_rows(len(alignment.rows), rng))
    samples = [sample_msa(alignment, config, rng) for _ in range(recycles + 1)]
    return (
        query_features(query, window)
        | msa_features(alignment, samples, window)
        | template_features(templates, window)
        | labels(truth, window, clamped)
    )


def training_draws(
    config: FeatureConfig, seed: int, step: int, index: int, recycles: int | None
) -> tuple[bool, int, np.random.Generator]:
    """-> whether FAPE is clamped, the number of recycles unless it is given, and the example's own generator.

    The examples of a step share the first two, so that no rank waits for another.
    """
    _check_settings(config, seed=seed, step=step, index=index, recycles=recycles or 0)
    shared = _generator(seed, _Stream.STEP, step)
    clamped = shared.random() < config.clamp_rate
    recycles = int(shared.integers(config.most_drawn + 1)) if recycles is None else recycles
    return clamped, recycles, _generator(seed, _Stream.EXAMPLE, step, index)


def _generator(seed: int, *place: int) -> np.random.Generator:
    # A plain list of numbers would not do: NumPy gives [seed, step] and [seed, step, 0] the same stream.
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


def _check_settings(config: FeatureConfig, **counts: int) -> None:
    for name, value in counts.items():
        if value < 0:
            raise SettingError(f"{name} is {value}, but cannot be negative.")
    for name, value in (("clusters", config.clusters), ("crop", config.crop)):
        if value < 1:
            raise SettingError(f"features.{name} is {value}, but must be at least 1.")


def _check_alignment(alignment: Alignment) -> None:
    rows, deletions = alignment.rows, alignment.deletions
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"The alignment has shape {rows.shape}, but needs at least one row and one column.")
    if deletions.shape != rows.shape:
        raise ValueError(f"The alignment's rows have shape {rows.shape}, but its deletions have {deletions.shape}.")
    if rows.min() < 0 or rows.max() > GAP:
        raise ValueError(f"The alignment's rows must hold residue types from 0 to {GAP}, as `encode` gives them.")


def _check_query(query: np.ndarray, templates: Sequence[Chain]) -> None:
    if GAP in query:
        raise ValueError(f"The query has a gap at position {np.argmax(query == GAP) + 1}. Remove that column.")
    for number, template in enumerate(templates, start=1):
        _check_chain(template, f"Template {number}", len(query))


def _check_chain(chain: Chain, name: str, columns: int) -> None:
    if len(chain.sequence) != columns:
        raise ValueError(f"{name} has {len(chain.sequence)} residues, but the alignment has {columns} columns.")
    if chain.mask.shape != (columns, len(ATOMS)) or chain.positions.shape != (columns, len(ATOMS), 3):
        raise ValueError(
            f"{name} has positions of shape {chain.positions.shape} and a mask of shape {chain.mask.shape}, "
            f"but needs {len(ATOMS)} atoms for each of its {columns} residues."
        )
