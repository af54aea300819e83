from dataclasses import replace

import gemmi
import numpy as np
import pytest

from foldspeed.data import read_structure, write_pdb
from foldspeed.errors import FoldspeedError

PLDDT = np.linspace(0, 100, 108)


def test_round_trip_with_an_unknown_residue(cytochrome, tmp_path):
    mask = cytochrome.mask.copy()
    mask[[0, 50]] = 0
    sequence = f"X{cytochrome.sequence[1:50]}X{cytochrome.sequence[51:]}"
    write_pdb(tmp_path / "a.pdb", replace(cytochrome, sequence=sequence, mask=mask), PLDDT)
    (chain,) = read_structure(tmp_path / "a.pdb")
    assert (chain.sequence, chain.resolution) == (sequence, 0.0)
    np.testing.assert_array_equal(chain.mask, mask)
    np.testing.assert_array_equal(chain.positions, cytochrome.positions * mask[..., None])


def test_the_file_is_complete_and_reproducible(cytochrome, tmp_path):
    for name in ("a.pdb", "b.pdb"):
        write_pdb(tmp_path / name, cytochrome, PLDDT)
    text = (tmp_path / "a.pdb").read_text()
    assert text == (tmp_path / "b.pdb").read_text()
    records = list(dict.fromkeys(line[:6].strip() for line in text.splitlines()))
    assert records == ["HEADER", "EXPDTA", "SEQRES", "CRYST1", "ATOM", "TER", "END"]
    assert {line[76:78] for line in text.splitlines() if line.startswith("ATOM")} == {" C", " N", " O", " S"}
    residues = gemmi.read_pdb_string(text)[0]["A"]
    np.testing.assert_allclose([residue[-1].b_iso for residue in residues], PLDDT, atol=0.006)


@pytest.mark.parametrize("shift", [np.nan, 1e5, -2e3])
def test_coordinates_that_do_not_fit_leave_no_file(cytochrome, tmp_path, shift):
    with pytest.raises(FoldspeedError, match="not written"):
        write_pdb(tmp_path / "a.pdb", replace(cytochrome, positions=cytochrome.positions + shift), PLDDT)
    assert not list(tmp_path.iterdir())
