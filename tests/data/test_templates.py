import shutil

import numpy as np
import pytest

from foldspeed.data import align_template, read_alignment, read_templates
from foldspeed.data.pairwise import blosum62
from foldspeed.errors import InputError
from foldspeed.protein.residues import decode, encode


def test_the_matrix_is_blosum62():
    assert blosum62()[encode("WAWCIDW"), encode("WAYCVED")].tolist() == [11, 4, 2, 9, 3, 2, -4]


def test_overhangs_insertions_and_deletions(cytochrome):
    own = cytochrome.sequence
    template = align_template(cytochrome, own[20:50] + "PPPP" + own[50:70] + own[75:] + "W" * 60)
    assert template.sequence == own[20:50] + "----" + own[50:70] + own[75:] + "-" * 60
    filled = np.array([letter != "-" for letter in template.sequence])
    np.testing.assert_array_equal(template.positions[filled], cytochrome.positions[np.r_[20:70, 75:108]])
    assert not template.mask[~filled].any()


def test_best_first_and_every_file_accounted_for(packaged, cytochrome, write, tmp_path):
    for new, old in {"a": "d1lfma_", "b": "d1crj__", "c": "d1cih__", "trypsin": "1A0J_A"}.items():
        shutil.copy(packaged / "structures" / f"{old}.pdb.gz", tmp_path / f"{new}.pdb.gz")
    write("empty.pdb", "")
    found = read_templates([tmp_path, tmp_path / "c.pdb.gz"], cytochrome.sequence, limit=2)
    assert found.used == [
        f"{tmp_path / 'c.pdb.gz'}: chain A covers 108 of 108 residues, 100% identical.",
        f"{tmp_path / 'b.pdb.gz'}: chain A covers 108 of 108 residues, 96% identical.",
    ]
    assert [chain.sequence == cytochrome.sequence for chain in found.chains] == [True, False]
    reasons = {"a.pdb.gz": "best 2", "c.pdb.gz": "twice", "empty.pdb": "is empty", "trypsin.pdb.gz": "resemble"}
    for line, (name, reason) in zip(sorted(found.passed_over), reasons.items(), strict=True):
        assert line.startswith(str(tmp_path / name))
        assert reason in line


def test_the_best_chain_of_a_file_is_taken(packaged):
    query = decode(read_alignment(packaged / "alignments" / "2gtl_C.a3m").rows[0])
    (chain,) = read_templates(packaged / "structures" / "2gtl.cif.gz", query).chains
    assert (chain.id, chain.sequence) == ("C", query)


def test_a_remote_homologue_is_used(packaged):
    thrombin = decode(read_alignment(packaged / "alignments" / "1ABI_H.a3m").rows[0])
    (trypsin,) = read_templates([packaged / "structures" / "1A0J_A.pdb.gz"], thrombin).chains
    assert trypsin.sequence.index("GDSGGP") == thrombin.index("GDSGGP")


@pytest.mark.parametrize(("name", "message"), [("gone.pdb", "no such file"), (".", "no PDB or mmCIF")])
def test_a_named_path_must_give_something(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_templates([tmp_path / name], "MKTAYIAK")
