import numpy as np
import pytest

from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import decode, encode
from foldspeed.protein.tables import tables


@pytest.fixture(scope="session")
def make_example():
    """A random chain and an alignment to it, whose rows keep about half of the query."""

    def make(depth, length, seed=0):
        rng = np.random.default_rng(seed)
        sequence = decode(rng.integers(21, size=length))
        query = encode(sequence)
        rows = np.where(rng.random((depth, length)) < 0.5, query, rng.integers(22, size=(depth, length), dtype="u1"))
        rows[0] = query
        mask = tables().atom37_exists.numpy()[query]
        positions = rng.normal(0, 10, (length, 37, 3)).astype(np.float32) * mask[..., None]
        return Chain(sequence, positions, mask), Alignment(rows, rng.poisson(0.5, rows.shape).astype(np.int32))

    return make
