"""Training examples for the multimer: a crop of a complex, with every true copy of each residue in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from foldspeed.config import FeatureConfig
from foldspeed.features.batch import Batch
from foldspeed.features.chains import joined, labels, side_by_side, template_features
from foldspeed.features.examples import complex_features, training_draws
from foldspeed.features.msa import msa_features
from foldspeed.features.pairing import merge, pair_by_species
from foldspeed.features.sampling import sample_complex_crop, sample_msa
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import encode


class Evidence(NamedTuple):
    """What is known of one protein of a complex. Without `paired` rows, `with_species` or else its own are paired."""

    alignment: Alignment
    paired: Alignment | None = None
    with_species: Alignment | None = None
    templates: Sequence[Chain] = ()


def complex_training_features(
    truth: Sequence[Chain],
    evidence: Callable[[str], Evidence],
    config: FeatureConfig,
    *,
    seed: int = 0,
    step: int = 0,
    index: int = 0,
    recycles: int | None = None,
) -> Batch:
    """As `training_features`. `evidence` is given a sequence, and is asked only of the proteins in the crop."""
    clamped, recycles, rng = training_draws(config, seed, step, index, recycles)
    numbers = {sequence: number for number, sequence in enumerate(dict.fromkeys(x.sequence for x in truth))}
    whole, order = joined(truth), [numbers[x.sequence] for x in truth]
    crop = sample_complex_crop(truth, config.crop, config.spatial_crop_rate, rng)
    batch = complex_features([len(x) for x in numbers], order, encode(whole.sequence), multimer=True)
    chain_of, places = batch["asym_id"].numpy() - 1, batch["residue_index"].numpy()[crop]
    batch = {key: x[crop] for key, x in batch.items()} | labels(whole, crop, clamped)

    present = np.unique(chain_of[crop]).tolist()
    found = {sequence: evidence(sequence) for sequence in dict.fromkeys(truth[i].sequence for i in present)}
    window = np.flatnonzero(np.isin(np.flatnonzero(np.isin(chain_of, present)), crop))
    alignment, known = _merged(list(found.values()), [list(found).index(truth[i].sequence) for i in present])
    samples = [sample_msa(alignment, config, rng) for _ in range(recycles + 1)]
    batch |= msa_features(alignment, samples, window, multimer=True)
    # A gap that only stands for another protein's row is nothing to guess.
    batch["bert_mask"] *= torch.from_numpy(np.stack([known[x.cluster_rows][:, window] for x in samples]))
    templates = [found[truth[i].sequence].templates for i in present]
    slots = side_by_side(templates, [len(truth[i].sequence) for i in present], config.templates, "A")
    return batch | template_features(slots, window) | _copies(truth, chain_of[crop], places)


def _merged(proteins: Sequence[Evidence], order: Sequence[int]) -> tuple[Alignment, np.ndarray]:
    paired = [x.paired for x in proteins if x.paired]
    if len(paired) < len(proteins) > 1:
        paired = pair_by_species([x.with_species or x.alignment for x in proteins], sorted(order))
    return merge([x.alignment for x in proteins], paired or None, order)


def _copies(truth: Sequence[Chain], chains: np.ndarray, places: np.ndarray) -> Batch:
    """Those outside the crop too: the model cannot know which of them it was cut from."""
    alike = {i: [x for x in truth if x.sequence == truth[i].sequence] for i in np.unique(chains)}
    if (most := max(map(len, alike.values()))) == 1:
        return {}
    positions = np.zeros((most, len(places), *truth[0].positions.shape[1:]), np.float32)
    mask = np.zeros(positions.shape[:-1], np.float32)
    for chain, copies in alike.items():
        own = chains == chain
        for number, copy in enumerate(copies):
            positions[number, own], mask[number, own] = copy.positions[places[own]], copy.mask[places[own]]
    return {"copy_positions": torch.from_numpy(positions), "copy_mask": torch.from_numpy(mask)}
