import gzip
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from foldspeed.config import preset
from foldspeed.data import load_example, read_alignment, read_structure, read_training_set, write_structure
from foldspeed.errors import InputError, SettingError
from foldspeed.protein.residues import decode


def alignment_of(example):
    return Path(example.members[0].alignment.source[0])


@pytest.fixture
def folder(packaged, tmp_path):
    """One protein, under names that say nothing."""
    (tmp_path / "set" / "deep").mkdir(parents=True)
    shutil.copy(packaged / "structures" / "d1cih__.pdb.gz", tmp_path / "set" / "deep" / "x.PDB.gz")
    shutil.copy(packaged / "alignments" / "d1cih__.a3m", tmp_path / "set" / "y.a3m")
    return tmp_path / "set"


def test_the_packaged_folder(packaged):
    found = read_training_set(packaged)
    assert [(example.name, alignment_of(example).stem) for example in found.examples] == [
        *(("1A0J_A:A", "1A0J_A"), ("1ABI_H:H", "1ABI_H"), ("1a5z_A:A", "1a5z_A")),
        *((f"2gtl:{chain}", f"2gtl_{kind}") for chain, kind in zip("ABCDEFGHIJKL", "ABCD" * 3, strict=True)),
        ("d1cih__:A", "d1cih__"),
    ]
    assert not found.problems
    assert sum("left out" in note for note in found.notes) == 6
    assert any("d1crj__" in note and "HGIFG[R]HSGQA" in note for note in found.notes)


def test_leftovers_are_reported_and_the_rest_is_used(folder, write, cytochrome):
    write("set/a_shallow.a3m", f">q\n{cytochrome.sequence}\n")
    write("set/b_tagged.a3m", f">q\nHHHHHH{cytochrome.sequence}\n" * 50)
    write("set/broken.pdb", "ATOM      1  N\n")
    (folder / "deep" / "loop").symlink_to(folder)
    found = read_training_set(folder)
    assert [alignment_of(example).name for example in found.examples] == ["y.a3m"]
    assert [(problem.file, problem.line) for problem in found.problems] == [(str(folder / "broken.pdb"), 1)]
    for part in ("2 alignments match", "a_shallow.a3m: left over", "b_tagged.a3m: left over", "already read"):
        assert part in "\n".join(found.notes)


def test_load_lays_the_chain_and_drops_repeated_rows(folder, write, cytochrome):
    write("set/y.a3m", f">q\nHHHHHH{cytochrome.sequence}\n" * 3)
    (example,) = read_training_set(folder).examples
    (chain,), alignment = example.truth(), example.evidence(example.members[0].sequence).alignment
    assert chain.sequence == "HHHHHH" + cytochrome.sequence
    assert alignment.rows.shape == (1, 114)
    np.testing.assert_array_equal(chain.positions[6:], cytochrome.positions)
    shutil.rmtree(folder)
    assert example.truth()[0] is chain


def test_the_fingerprint_follows_content_not_place(folder, tmp_path):
    before = read_training_set(folder).fingerprint
    moved = folder.rename(tmp_path / "moved")
    found = read_training_set(moved)
    assert found.fingerprint == before
    path = Path(found.examples[0].structure)
    path.write_bytes(gzip.decompress(path.read_bytes()).replace(b"5.488", b"5.489"))
    assert read_training_set(moved).fingerprint != before
    with pytest.raises(InputError, match="has changed"):
        found.examples[0].truth()


def test_nothing_matching_is_an_error(folder, packaged):
    shutil.copy(packaged / "structures" / "d1crj__.pdb.gz", folder / "deep" / "x.PDB.gz")
    with pytest.raises(InputError, match=r"(?s)nothing to train on.*residue 43"):
        read_training_set(folder)
    with pytest.raises(InputError, match="no such folder"):
        read_training_set(folder / "gone")


@pytest.mark.parametrize(("chain", "index"), [(None, 1), ("F", 5)])
def test_load_example_featurises_the_matching_chain(packaged, chain, index):
    import torch

    from foldspeed.features import training_features, unique_rows

    structure, a3m = packaged / "structures" / "2gtl.cif.gz", packaged / "alignments" / "2gtl_B.a3m"
    config, draw = preset("tiny"), {"seed": 3, "step": 5, "index": 2, "recycles": 1}
    batch = load_example(str(structure), str(a3m), config, chain=chain, **draw)
    truth, alignment = read_structure(structure)[index], unique_rows(read_alignment(a3m))
    torch.testing.assert_close(batch, training_features(truth, alignment, config.features, **draw))


def test_load_example_says_what_is_wrong(packaged):
    structures, a3m, tiny = packaged / "structures", packaged / "alignments" / "d1cih__.a3m", preset("tiny")
    own = structures / "d1cih__.pdb.gz"
    with pytest.raises(InputError, match=r"residue 43 .*HGIFG\[R\].*HGIFG\[A\]"):
        load_example(structures / "d1crj__.pdb.gz", a3m, tiny)
    with pytest.raises(InputError, match="Choose one of: A"):
        load_example(own, a3m, tiny, chain="Q")
    with pytest.raises(SettingError, match="reads no templates"):
        load_example(own, a3m, replace(tiny, templates=None), templates=[own])
    with pytest.warns(UserWarning, match="1A0J_A.pdb.gz: passed over"):
        batch = load_example(own, a3m, tiny, templates=[structures / "d1lfma_.pdb.gz", structures / "1A0J_A.pdb.gz"])
    assert batch["template_all_atom_mask"].any(dim=-1).sum(dim=-1).tolist() == [103]


def test_alignments_may_be_stockholm_openfolds_or_cut_from_a_complex(folder, write, cytochrome):
    (folder / "y.a3m").unlink()
    query, hit = cytochrome.sequence, "W" + cytochrome.sequence[1:]
    stockholm = f"# STOCKHOLM 1.0\nq {query}\nh {hit}\n//\n"
    ways = [
        {"a.sto": stockholm},
        {"of/uniref90_hits.sto": stockholm, "of/bfd_hits.a3m": f">q\n{query}\n"},
        {"ab.a3m": f"#108,3 1,1\n>q\n{query}MKT\n>h\n{hit}---\n"},
    ]
    for files in ways:
        paths = [write(f"set/{name}", text) for name, text in files.items()]
        (example,) = read_training_set(folder).examples
        assert [decode(x) for x in example.evidence(query).alignment.rows] == [query, hit]
        for path in paths:
            path.unlink()


def test_a_file_without_protein_is_left_out_and_no_problem(folder, write):
    write("set/dna.pdb", "ATOM      1  P    DA A   1       1.000   1.000   1.000  1.00  0.00           P\n")
    found = read_training_set(folder)
    assert not found.problems and "dna.pdb: left out, as it has no protein." in "".join(found.notes)


@pytest.mark.parametrize(("name", "scale"), [("x.cif", 1), ("x.pdb", 1), ("x_unrelaxed_rank_001_m.pdb", 0.01)])
def test_of_a_prediction_only_the_sure_residues_are_learnt(folder, cytochrome, name, scale):
    shutil.rmtree(folder / "deep")
    write_structure(path := folder / name, [cytochrome], np.where(np.arange(108) < 8, 30, 80) * scale)
    if "unrelaxed" in name:  # As ColabFold writes it, with nothing but atoms.
        path.write_text("".join(x for x in path.read_text().splitlines(True) if x.startswith("ATOM")))
    batch = read_training_set(folder).examples[0].batch(preset("tiny"), 0)
    assert batch["all_atom_mask"][:, 1].tolist() == [0] * 8 + [1] * 100 and batch["resolution"] == 0
    write_structure(path, [cytochrome], np.full(108, 49))
    with pytest.raises(InputError, match="no residue has a pLDDT of 50"):
        read_training_set(folder)


def test_the_b_factors_of_an_experiment_are_no_plddt(packaged):
    assert [read_structure(packaged / "structures" / x)[0].plddt for x in ("2sdf.pdb.gz", "d1cih__.pdb.gz")] == [
        None
    ] * 2


def test_a_chain_with_a_gap_and_no_sequence_is_told_of(folder, write, cytochrome):
    lines = gzip.decompress((folder / "deep/x.PDB.gz").read_bytes()).decode().splitlines(True)
    write("set/deep/x.PDB.gz", "".join(x for x in lines if x.startswith("ATOM") and int(x[22:26]) not in (20, 21)))
    assert "laid on the 108 columns, with 106" in "".join(read_training_set(folder).notes)
    write("set/y.a3m", f">q\n{read_structure(folder / 'deep/x.PDB.gz')[0].sequence}\n")
    assert "broken after its residue 24, but is learnt as joined" in "".join(read_training_set(folder).notes)
