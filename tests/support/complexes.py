"""Real complexes: parts of earthworm haemoglobin, in which A, E and I are one globin, B, F and J another, and so on."""

import functools
from dataclasses import replace

import numpy as np

from foldspeed.data import read_structure
from foldspeed.features import Evidence, complex_training_features, single_sequence
from tests.support.models import STRUCTURES


@functools.cache
def _all():
    return {x.id: x for x in read_structure(STRUCTURES / "2gtl.cif.gz")}


def globins(ids, part=slice(None)):
    chains = [_all()[x] for x in ids]
    return [replace(x, sequence=x.sequence[part], positions=x.positions[part], mask=x.mask[part]) for x in chains]


def batch_of(chains, config, **draw):
    return complex_training_features(chains, lambda x: Evidence(single_sequence(x)), config.features, **draw)


def moved(chain, seed, angle, shift):
    """Turned about its centre by about so many radians, and shifted by so many Å."""
    rng, centre = np.random.default_rng(seed), chain.positions[chain.mask > 0].mean(0)
    axis, direction = (x / np.linalg.norm(x) for x in rng.normal(size=(2, 3)))
    half = np.cross(np.eye(3), axis * angle / 2)
    rotation = np.linalg.solve(np.eye(3) - half, np.eye(3) + half)
    positions = ((chain.positions - centre) @ rotation + centre + shift * direction) * chain.mask[..., None]
    return replace(chain, positions=positions.astype(np.float32))
