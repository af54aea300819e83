import json
import sys
from dataclasses import replace

import gemmi
import numpy as np
import pytest

import foldspeed as fs
from foldspeed.data import read_alignment
from foldspeed.nn.base import randomise
from foldspeed.predict.models import tag_of
from foldspeed.protein.residues import decode
from tests.support.models import CYTOCHROME, TEMPLATES, small_config

A3M = CYTOCHROME[1]
SEQUENCE = decode(read_alignment(A3M).rows[0])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.safetensors"
    randomise(fs.AlphaFold(small_config())).save(path)
    return path


def test_the_files_hold_the_prediction(weights, tmp_path):
    (found,) = fs.predict(A3M, tmp_path, weights)
    assert found.structure_path.name == "d1cih___unrelaxed_rank_001_tiny_seed_000.pdb"
    residues, scores = (
        gemmi.read_structure(str(found.structure_path))[0]["A"],
        json.loads(found.scores_path.read_text()),
    )
    assert gemmi.one_letter_code([residue.name for residue in residues]) == SEQUENCE  # Whole, not cropped.
    alphas = [residue["CA"][0] for residue in residues]
    np.testing.assert_allclose([atom.pos.tolist() for atom in alphas], found.chain.positions[:, 1], atol=6e-4)
    for written in ([atom.b_iso for atom in alphas], scores["plddt"]):
        np.testing.assert_allclose(written, found.plddt, atol=6e-3)
    np.testing.assert_allclose(scores["pae"], found.pae, atol=6e-3)
    assert (scores["max_pae"], scores["ptm"]) == (found.pae.max(), round(found.ptm, 2)) and found.plddt.std() > 0.1


def test_released_models_are_named_as_colabfold_names_them():
    tags = [tag_of(replace(small_config(), name=name)) for name in ("model_3_ptm", "model_1_multimer_v3", "../x")]
    assert tags == ["alphafold2_ptm_model_3", "alphafold2_multimer_v3_model_1", ".._x"]


def test_the_same_inputs_give_the_same_bytes_and_each_setting_counts(weights, tmp_path):
    (fasta := tmp_path / "query.fasta").write_text(f">q\n{SEQUENCE.lower()}\n")

    def structure(name, source=A3M, **settings):
        return fs.predict(source, tmp_path / name, weights, **settings)[0].structure_path.read_bytes()

    plain = structure("plain")
    assert structure("plain") == structure("fasta", fasta, alignments=A3M.parent) == plain
    changes = [{"random_seed": 1}, {"num_recycle": 0}, {"msa_mode": "single_sequence"}, {"templates": TEMPLATES}]
    changes += [{"num_ensemble": 2}, {"max_seq": 2}, {"max_extra_seq": 1}, {"initial_guess": CYTOCHROME[0]}]
    assert len({plain, *(structure(str(i), **change) for i, change in enumerate(changes))}) == 9


def test_dropout_is_off_unless_asked_for_and_follows_the_seed(weights, tmp_path):
    off, on, again = (
        fs.predict(A3M, tmp_path / str(i), weights, use_dropout=x, num_recycle=0)[0].chain.positions
        for i, x in enumerate((False, True, True))
    )
    assert np.array_equal(on, again) and not np.allclose(on, off, atol=1e-2)


def test_results_from_other_inputs_are_replaced_only_when_asked(weights, tmp_path):
    path = fs.predict(A3M, tmp_path, weights)[0].structure_path
    before = path.read_bytes()
    with pytest.raises(fs.InputError, match="--overwrite-existing-results"):
        fs.predict(A3M, tmp_path, weights, num_recycle=0)
    assert path.read_bytes() == before
    fs.predict(A3M, tmp_path, weights, num_recycle=0, overwrite=True)
    assert path.read_bytes() != before


def test_a_sequence_is_never_folded_alone_unasked_and_all_faults_come_first(weights, tmp_path):
    (fasta := tmp_path / "jobs.fasta").write_text(">a\nMKTAYIAK\n>b\nMKT5YIAK\n")
    with pytest.raises(fs.FoldspeedError) as error:
        fs.predict(fasta, tmp_path / "out", weights)
    assert "line 1: a has no alignment" in str(error.value) and "line 4" in str(error.value)
    assert not (tmp_path / "out").exists()


def test_one_failed_job_does_not_stop_the_rest(weights, tmp_path, monkeypatch):
    ranking = sys.modules["foldspeed.predict.ranking"]
    fold = ranking.fold

    def failing(model, query, *arguments, **settings):
        if query.lengths == [5]:
            raise MemoryError("out of memory")
        return fold(model, query, *arguments, **settings)

    monkeypatch.setattr(ranking, "fold", failing)
    (fasta := tmp_path / "jobs.fasta").write_text(">a\nMKTAY\n>b\nMKTAYIAK\n")
    with pytest.raises(fs.FoldspeedError, match="1 of 2 jobs failed:\na: out of memory"):
        fs.predict(fasta, tmp_path / "out", weights, msa_mode="single_sequence")
    assert [path.name[0] for path in (tmp_path / "out").glob("*.pdb")] == ["b"]


def test_a_full_disk_leaves_no_structure_without_scores(weights, tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(sys.modules["foldspeed.predict.ranking"], "write_text", full)
        fs.predict(A3M, tmp_path, weights)
    assert {path.name for path in tmp_path.iterdir()} <= {
        ".lock",
        "log.txt",
        "config.json",
        "cite.bibtex",
        "summary.csv",
    }


def test_templates_are_refused_for_weights_that_never_saw_one(tmp_path):
    fs.AlphaFold(small_config()).save(tmp_path / "weights.safetensors")
    with pytest.raises(fs.InputError, match="never trained with templates"):
        fs.predict(A3M, tmp_path / "out", tmp_path, templates=TEMPLATES)


def test_a_chain_that_cannot_fit_is_refused_before_anything_is_written(weights, tmp_path, monkeypatch):
    (jobs := tmp_path / "jobs.fasta").write_text(f">short\n{SEQUENCE}\n>long\n{'A' * 5000}\n")
    monkeypatch.setenv("FOLDSPEED_MEMORY", "1")
    with pytest.raises(
        fs.InputError, match=r"jobs.fasta, line 3: long does not fit. 5000 residues need about .* 1.00 GB"
    ):
        fs.predict(jobs, tmp_path / "out", weights, msa_mode="single_sequence")
    assert not (tmp_path / "out").exists()
