"""TM-score and DockQ against the figures of tmtools 0.3.0 and DockQ 2.1.3, which are checked too where installed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from foldspeed.data import align_template, read_structure, write_structure
from foldspeed.features.chains import joined
from foldspeed.protein.docking import dockq
from foldspeed.protein.scores import tm_score
from tests.support.complexes import globins, moved
from tests.support.models import STRUCTURES

TM_SCORES = {
    ("d1cih__.pdb.gz", 0, "d1lfma_.pdb.gz", 0): 0.97318,
    ("1A0J_A.pdb.gz", 0, "1ABI_H.pdb.gz", 0): 0.91062,
    ("2gtl.cif.gz", 0, "2gtl.cif.gz", 1): 0.88276,
    ("2gtl.cif.gz", 12, "2gtl.cif.gz", 14): 0.74268,
    ("1a5z_A.pdb.gz", 0, "1A0J_A.pdb.gz", 0): 0.18642,
    ("2sdf.pdb.gz", 0, "d1cih__.pdb.gz", 0): 0.16278,
}
# The true chains; those that stand for a prediction; and how far the last of these is turned and shifted.
DOCKQS = {
    ("AD", "EH", 0, 0): 0.98804,
    ("AD", "AH", 0, 0): 0.01622,
    ("BC", "JK", 0.1, 1): 0.89751,
    ("BC", "FG", 0.3, 3): 0.52869,
    ("DA", "LI", 0.6, 6): 0.21083,
    ("ABCD", "EFGH", 0.2, 2): 0.85335,
}


def paired_atoms(first, i, second, j):
    """By their sequences, or from the start where those are unrelated."""
    true, other = read_structure(STRUCTURES / first)[i], read_structure(STRUCTURES / second)[j]
    laid = align_template(other, true.sequence)
    pairs = [x.positions[(true.mask * laid.mask)[:, 1] > 0, 1] for x in (laid, true)]
    if len(pairs[0]) < len(true.sequence) / 2:
        pairs = [x.positions[: min(len(true.sequence), len(other.sequence)), 1] for x in (other, true)]
    return [x.astype(float) for x in pairs]


def docked(true, predicted, angle, shift):
    *others, last = globins(predicted)
    return [replace(x, id=y) for x, y in zip([*others, moved(last, 0, angle, shift)], true, strict=True)], globins(true)


@pytest.mark.parametrize("pair", TM_SCORES, ids=str)
def test_tm_score(pair):
    ours, true = map(torch.from_numpy, paired_atoms(*pair))
    assert tm_score(ours, true, torch.ones(len(true))) == pytest.approx(TM_SCORES[pair], abs=2e-3)


@pytest.mark.parametrize("pair", DOCKQS, ids=str)
def test_dockq(pair):
    predicted, true = map(joined, both := docked(*pair))
    chains = np.repeat(np.arange(len(both[1])), [len(x.sequence) for x in both[1]])
    arrays = predicted.positions, true.positions, true.mask, chains, predicted.mask
    assert dockq(*map(torch.from_numpy, arrays)) == pytest.approx(DOCKQS[pair], abs=1e-3)


@pytest.mark.parametrize("pair", TM_SCORES, ids=str)
def test_those_are_the_figures_of_tmtools(pair):
    ours, true = paired_atoms(*pair)
    found = pytest.importorskip("tmtools").tm_align(ours, true, *["A" * len(true)] * 2, ["A" * len(true)] * 2)
    assert found.tm_norm_chain2 == pytest.approx(TM_SCORES[pair], abs=1e-4)


@pytest.mark.parametrize("pair", DOCKQS, ids=str)
def test_those_are_the_figures_of_dockq(pair, tmp_path):
    package, paths = pytest.importorskip("DockQ.DockQ"), [tmp_path / "model.pdb", tmp_path / "native.pdb"]
    for path, chains in zip(paths, docked(*pair), strict=True):
        write_structure(path, chains, np.zeros(sum(len(x.sequence) for x in chains)))
    structures = (package.load_PDB(str(x)) for x in paths)
    interfaces, total = package.run_on_all_native_interfaces(*structures, chain_map={x: x for x in pair[0]})
    assert total / len(interfaces) == pytest.approx(DOCKQS[pair], abs=1e-4)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(n=st.integers(1, 60), seed=st.integers(0, 99))
def test_a_rigid_motion_scores_one_whatever_is_masked(n, seed):
    (chain,) = globins("A", slice(10, 10 + n))
    mask = torch.from_numpy(np.random.default_rng(seed).random(n) < 0.8).float().index_fill_(0, torch.tensor(0), 1)
    ours, true = (torch.from_numpy(x.positions[:, 1]) for x in (moved(chain, seed, 2, 30), chain))
    assert tm_score(ours, true * mask[:, None], mask) == pytest.approx(1, abs=1e-6)


def test_chains_that_do_not_touch_have_no_dockq():
    far = joined([*globins("A"), moved(*globins("D"), 0, 0, 99)])
    atoms, mask = torch.from_numpy(far.positions), torch.from_numpy(far.mask)
    assert dockq(atoms, atoms, mask, torch.arange(len(mask)) >= 151, mask) is None
