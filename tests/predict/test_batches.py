"""Complexes, searches, ranking and reruns, on small models."""

import csv
import json
import logging
import re
import shutil
import socket
import subprocess
import sys

import gemmi
import numpy as np
import pytest
import torch
from Bio.PDB import MMCIFParser, PDBParser

import foldspeed as fs
from foldspeed import report
from foldspeed.data import read_jobs, read_structure, write_structure
from foldspeed.data.writing import chain_ids
from foldspeed.features import complex_features, prediction_features
from foldspeed.features.alignments import single_sequence, unique_rows
from foldspeed.nn.base import randomise
from foldspeed.predict import Query, Settings, fold
from foldspeed.predict.models import features_for, files_for
from foldspeed.predict.relaxing import relax, violating
from foldspeed.protein.confidence import ipsae
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import decode, encode
from tests.support.models import ASSETS, CYTOCHROME, TEMPLATES, small_config
from tests.support.servers import MMseqs, archive, serving

X, Y = "MKTAYIAKQR", "GSHMLEDP"
ALONE = {"msa_mode": "single_sequence"}
(TRUTH,) = read_structure(CYTOCHROME[0])


@pytest.fixture
def fasta(tmp_path):
    def write(**jobs):
        (path := tmp_path / "jobs.fasta").write_text("".join(f">{name}\n{x}\n" for name, x in jobs.items()))
        return path

    return write


def test_a_complex_has_every_file_and_plots_with_its_chains_as_typed(multimer, fasta, tmp_path):
    (best,) = fs.predict(fasta(a=f"{X}:{Y}:{X}"), out := tmp_path / "out", multimer, num_seeds=2, **ALONE)
    ranked = [
        f"{kind}_rank_00{i}_{x.tag}.{end}"
        for i, x in enumerate((best, *best.others), 1)
        for kind, end in (("unrelaxed", "pdb"), ("unrelaxed", "cif"), ("scores", "json"))
    ]
    others = ["coverage.png", "plddt.png", "pae.png", "predicted_aligned_error_v1.json", "pae_afdb.json"]
    once = {"a.a3m", "a.html", "a.done.txt", "log.txt", "config.json", "cite.bibtex", "summary.csv", ".lock"}
    assert {path.name for path in out.iterdir()} == once | {f"a_{name}" for name in ranked + others}

    for path, parser in ((best.structure_path, PDBParser), (best.structure_path.with_suffix(".cif"), MMCIFParser)):
        assert [(x.id, x.sequence) for x in read_structure(path)] == [("A", X), ("B", Y), ("C", X)]
        residues = list(parser().get_structure("", path).get_residues())
        assert [x.id[1] for x in residues] == [*range(1, 11), *range(1, 9), *range(1, 11)]
        np.testing.assert_allclose([x["CA"].coord for x in residues], best.chain.positions[:, 1], atol=6e-4)
        np.testing.assert_allclose([x["CA"].bfactor for x in residues], best.plddt, atol=6e-3)
    scores = json.loads(best.scores_path.read_text())
    assert scores["iptm"] == round(best.iptm, 2) and [*scores["pairwise_ipsae"]] == ["A-B", "A-C", "B-C"]
    assert scores["per_chain_plddt"]["B"] == pytest.approx(best.plddt[10:18].mean(), abs=6e-3)
    (database,) = json.loads((out / "a_pae_afdb.json").read_text())
    assert database == {"predicted_aligned_error": best.pae.round().tolist(), "max_predicted_aligned_error": 31.75}
    assert (
        json.loads((out / "a_predicted_aligned_error_v1.json").read_text())["predicted_aligned_error"] == scores["pae"]
    )
    first, second = csv.DictReader((out / "summary.csv").read_text().splitlines())
    assert float(first["score"]) == pytest.approx(80 * best.iptm + 20 * best.ptm, abs=6e-3)
    assert best.score("auto") > best.others[0].score("auto") and (first["file"], second["rank"]) == (
        best.structure_path.name,
        "2",
    )
    assert re.search(r"rank_001_tiny_multimer_seed_00. pLDDT=\S+ pTM=\S+ ipTM=", (out / "log.txt").read_text())


def test_the_order_of_chains_changes_only_the_order(multimer):
    model, own = fs.AlphaFold.from_file(multimer), [single_sequence(x) for x in (X, Y)]
    config = fs.config.FeatureConfig(mask_rate=0, recycles=0)
    first, second = (fold(model, Query(own, order), config) for order in ((0, 1, 0), (0, 0, 1)))
    swap = np.ix_([0, 2, 1], [0, 2, 1])
    np.testing.assert_allclose(first.chains[1].positions, second.chains[2].positions, atol=2e-3)
    np.testing.assert_allclose(first.chain_tm, second.chain_tm[swap], atol=1e-5)


def test_the_scores_of_chains_follow_their_definitions(multimer):
    model, query = fs.AlphaFold.from_file(multimer), Query([single_sequence(x) for x in (X * 3, Y)], (0, 1, 1))
    found = fold(model, query, keep=["pair"])
    chances = model.heads.pae(torch.from_numpy(found.representations["pair"])).softmax(-1).detach().numpy()
    chains = np.repeat([0, 1, 2], query.lengths)

    def score(some, across):
        own = np.isin(chains, some)
        terms = chances @ (
            1 / (1 + (np.arange(0.25, 32, 0.5) / (1.24 * (max(19, own.sum()) - 15) ** (1 / 3) - 1.8)) ** 2)
        )
        return max(terms[i, own & ((chains != chains[i]) | (not across))].mean() for i in np.flatnonzero(own))

    expected = [score([0, 1, 2], False), score([0, 1, 2], True), score([0], False), score([0, 2], True)]
    assert [found.ptm, found.iptm, found.chain_tm[0, 0], found.chain_tm[2, 0]] == pytest.approx(expected, rel=1e-4)

    pae = torch.full((33, 33), 20.0)
    pae[0, 1:31], pae[5, 0] = 1, 9  # One residue is sure of 30 of the other chain's.
    assert ipsae(pae, torch.tensor([0] + [1] * 32))[1, 0] == pytest.approx(1 / (1 + (1.24 * 15 ** (1 / 3) - 1.8) ** -2))


def test_pass_by_pass_is_the_models_own_recycling():
    model = randomise(fs.AlphaFold(small_config(recycles=2))).eval()
    alignment = read_jobs(CYTOCHROME[1]).jobs[0].chains[0].alignment
    found = fold(model, query := Query([alignment]), seed=5)
    with torch.no_grad():
        expected = model(prediction_features(query.merged(False), model.config.features, seed=5))
    np.testing.assert_array_equal(found.chain.positions, expected["atom_positions"])
    assert found.recycles == 2 and found.ptm == expected["ptm"]


def test_recycling_and_seeds_stop_early(multimer, fasta, tmp_path):
    def folded(name, **settings):
        (best,) = fs.predict(fasta(a=f"{X}:{Y}"), tmp_path / name, multimer, num_recycle=3, **ALONE, **settings)
        return best.recycles, len(best.others)

    assert folded("all", num_seeds=2) == (3, 1) and folded("settled", recycle_early_stop_tolerance=99) == (1, 0)
    assert folded("enough", num_seeds=3, stop_at_score=0) == (0, 0)


def test_a_monomers_weights_fold_a_complex_only_when_asked(fasta, tmp_path):
    randomise(fs.AlphaFold(small_config())).save(path := tmp_path / "monomer.safetensors")
    with pytest.raises(fs.InputError, match="--model-type alphafold2_ptm"):
        fs.predict(fasta(a=f"{X}:{X}"), tmp_path / "out", path, **ALONE)
    assert fs.predict(fasta(a=f"{X}:{X}"), tmp_path / "out", path, model_type="alphafold2_ptm", **ALONE)[0].iptm > 0
    assert complex_features([2], (0, 0), encode("MKMK"), False)["residue_index"].tolist() == [0, 1, 202, 203]


def test_a_job_that_lacks_the_score_to_rank_by_says_which_it_takes(fasta, tmp_path, caplog):
    randomise(fs.AlphaFold(small_config())).save(path := tmp_path / "monomer.safetensors")
    (found,) = fs.predict(fasta(a=X), tmp_path / "out", path, rank="iptm", **ALONE)
    assert "a has no iptm score, so it is ranked by ptm." in caplog.text and found.score("iptm") == 100 * found.ptm


def test_each_job_takes_the_models_that_suit_it(tmp_path):
    (tmp_path / "params").mkdir()
    for name in (f"params_model_{i}{kind}.npz" for i in range(1, 6) for kind in ("", "_ptm", "_multimer_v3")):
        (tmp_path / "params" / name).touch()

    def names(is_complex, **settings):
        return [
            x.stem.removeprefix("params_model_")
            for x in files_for(None, is_complex, Settings(data=tmp_path, **settings))
        ]

    assert names(False) == [f"{i}_ptm" for i in range(1, 6)] and names(True, num_models=1) == ["1_multimer_v3"]
    assert names(False, model_type="alphafold2", model_order=(4, 2, 5), num_models=2) == ["2", "4"]
    rows = [
        features_for(fs.config.preset(x), Settings(), y) for x, y in (("model_2", True), ("model_5_multimer_v3", True))
    ]
    assert [(x.clusters, x.extra_rows, x.recycles, x.tolerance) for x in rows] == [
        (508, 5120, 3, 0),
        (508, 2048, 20, 0.5),
    ]


@pytest.mark.parametrize("zip", [False, True])
def test_a_rerun_folds_only_what_is_not_finished(multimer, fasta, tmp_path, caplog, zip):
    settings = {"out": tmp_path / "out", "weights": multimer, "zip": zip, **ALONE}
    (first,) = fs.predict(fasta(a=f"{X}:{Y}"), **settings)
    caplog.clear()
    with caplog.at_level(logging.INFO, "foldspeed"):
        again, _, _ = fs.predict(fasta(a=f"{X}:{Y}", b=X, c=Y), **settings)
    assert re.findall(r"Query \S+ (\w)", caplog.text) == ["c", "b"] and "left" in caplog.text
    np.testing.assert_allclose(again.chain.positions, first.chain.positions, atol=6e-4)
    np.testing.assert_allclose(again.chain_tm, first.chain_tm, atol=6e-4)
    assert again.structure_path == first.structure_path and len((tmp_path / "out/summary.csv").read_text().split()) == 4
    with pytest.raises(fs.InputError, match="other inputs"):
        fs.predict(fasta(a=f"{Y}:{X}"), **settings)
    fs.predict(fasta(a=f"{Y}:{X}"), **settings | {"zip": False}, random_seed=1, overwrite=True)
    assert not list((tmp_path / "out").glob("a[._]*seed_000*")) and not (tmp_path / "out/a.result.zip").exists()


def test_a_stored_record_of_a_job_is_read(multimer, fasta, tmp_path):
    shutil.copy(ASSETS / "stored/job-1.done.txt", tmp_path / "old.done.txt")
    fs.predict(fasta(a=X), tmp_path, multimer, **ALONE)
    assert (tmp_path / "summary.csv").read_text().split()[2].startswith("old,1,tiny_seed_000,51.5,")


def test_the_users_own_files_stay_and_an_empty_one_fails_by_itself(multimer, tmp_path):
    texts = {"a.a3m": f">mine\n{X}\n", "config.json": "{}", "empty.fasta": ""}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(fs.FoldspeedError, match=r"1 of 2 jobs failed:\n.*empty.fasta: The file is empty"):
        fs.predict(tmp_path, tmp_path, multimer)
    assert {name: (tmp_path / name).read_text() for name in texts} == texts and (tmp_path / "a.done.txt").exists()


def test_a_screen_searches_each_protein_once_and_its_alignments_serve_offline(multimer, fasta, tmp_path, monkeypatch):
    jobs = fasta(xy=f"{X}:{Y}", xw=f"{X}:WWAW", xx=f"{X}:{X}")
    with serving(stand_in := MMseqs()) as url:
        assert fs.predict(jobs, tmp_path / "msas", host_url=url, msa_only=True) == []
        online = fs.predict(jobs, tmp_path / "online", multimer, host_url=url)
    assert sorted(x for mode, some in stand_in.submitted for x in some if mode == "env") == sorted([X, Y, "WWAW"])
    assert [mode for mode, _ in stand_in.submitted].count("pairgreedy") == 2

    monkeypatch.setattr(socket.socket, "connect", None)
    offline = fs.predict(
        jobs, tmp_path / "offline", multimer, alignments=tmp_path / "msas", templates=TEMPLATES, search_templates=True
    )
    assert "protein 2, templates: none fits" in (tmp_path / "offline/log.txt").read_text()
    for one, other in zip(online, offline, strict=True):
        np.testing.assert_array_equal(one.chain.positions, other.chain.positions)
    (job,) = read_jobs(tmp_path / "msas/xy.a3m").jobs
    assert [decode(x.paired.rows[1]) for x in job.chains] == ["P" + X[1:], "P" + Y[1:]]


def test_a_failed_search_fails_only_its_job_and_another_server_can_finish(multimer, fasta, tmp_path):
    with (
        serving(MMseqs({"/ticket/msa": [{"status": "ERROR"}]})) as url,
        pytest.raises(fs.FoldspeedError, match="1 of 2"),
    ):
        fs.predict(fasta(a=Y, b=X), tmp_path / "out", multimer, host_url=url)
    assert [path.name for path in (tmp_path / "out").glob("*.done.txt")] == ["b.done.txt"]
    with serving(other := MMseqs()) as url:
        fs.predict(fasta(a=Y, b=X), tmp_path / "out", multimer, host_url=url)
    assert [list(some) for _, some in other.submitted] == [[Y]]


def test_alignments_that_were_brought_are_not_sent_and_not_overwritten(multimer, fasta, tmp_path):
    texts = {"xy.a3m": f">mine\n{X}\n>hit OX=1\nAaa{X[1:]}\n", "y.a3m": f">y\n{Y}\n", "cite.bibtex": "@book{mine}"}
    (out := tmp_path / "out").mkdir()
    for name, text in texts.items():
        (out / name).write_text(text)
    jobs, settings = fasta(xy=f"{X}:{Y}"), {"weights": multimer, "alignments": out, "overwrite": True}
    with serving(stand_in := MMseqs()) as url:
        fs.predict(jobs, out, host_url=url, search_templates=True, **settings)
    assert not stand_in.submitted and {name: (out / name).read_text() for name in texts} == texts
    assert "2 + 1, and 0 are paired" in (out / "log.txt").read_text()
    with pytest.raises(fs.FoldspeedError, match="No rows pair"):
        fs.predict(jobs, out, pair_mode="paired", **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [3, 3, 3]),
        ({"pair_strategy": "complete"}, [2, 3, 3]),
        ({"pair_mode": "unpaired"}, [1, 3, 3]),
        ({"pair_mode": "paired", "pair_strategy": "complete"}, [2, 2, 2]),
    ],
)
def test_pairing_follows_its_flags(fasta, tmp_path, settings, expected):
    for x, species in ((X, "12"), (Y, "12"), ("WWAW", "1")):
        hits = "".join(f">hit OX={each}\n{'CD'[int(each) - 1]}{x[1:]}\n" for each in species)
        (tmp_path / f"{x}.a3m").write_text(f">q\n{x}\n{hits}")
    jobs = fasta(a=f"{X}:{Y}:WWAW")
    fs.predict(jobs, tmp_path / "out", alignments=tmp_path, msa_only=True, jobname_prefix="p", **settings)
    chains = read_jobs(tmp_path / "out/p_0.a3m").jobs[0].chains
    assert [len(chains[0].paired.rows), *(len(unique_rows(x.alignment).rows) for x in chains[:2])] == expected
    assert f"p_0 is a, of {jobs}, line 1" in (tmp_path / "out/log.txt").read_text()


def test_a_rerun_in_the_input_folder_takes_no_result_for_input(multimer, tmp_path):
    (tmp_path / "a.csv").write_text(f"id,sequence\na,{X}:{Y}\n")
    first, again = (fs.predict(tmp_path, tmp_path, multimer, **ALONE) for _ in range(2))
    assert [x.structure_path for x in again] == [first[0].structure_path]


def test_a_failed_relaxation_keeps_the_prediction(multimer, fasta, tmp_path, monkeypatch):
    def failing(*_):
        raise fs.FoldspeedError("OpenMM could not relax it.")

    monkeypatch.setattr(sys.modules["foldspeed.predict.ranking"], "relax", failing)
    with pytest.raises(fs.InputError, match="cannot be relaxed"):
        fs.predict(fasta(a="MKXA"), tmp_path / "out", multimer, amber=True, **ALONE)
    with pytest.raises(fs.FoldspeedError, match="unrelaxed structures are written"):
        fs.predict(fasta(a=X), tmp_path / "out", multimer, amber=True, **ALONE)
    assert len(list((tmp_path / "out").glob("a_unrelaxed_*"))) == 2


def test_weights_are_downloaded_only_if_missing_and_replace_none(multimer, fasta, tmp_path, monkeypatch):
    asked, names = [], [f"params_model_{i}.npz" for i in ("1_ptm", "1_multimer_v3")]
    (tmp_path / "params").mkdir()
    (tmp_path / "params" / names[0]).write_text("mine")
    monkeypatch.setattr(fs.AlphaFold, "from_file", lambda _, read=fs.AlphaFold.from_file: read(multimer))
    settings = {"data": tmp_path, "download_weights": True, **ALONE}
    with serving(lambda *_: asked.append(1) or (archive(dict.fromkeys(names, b"theirs"), "w"), 200, None)) as url:
        monkeypatch.setenv("FOLDSPEED_WEIGHTS_URL", url)
        for count, sequence in enumerate((X, f"{X}:{Y}")):
            fs.predict(fasta(a=sequence), tmp_path / str(count), **settings)
            assert len(asked) == count
    assert [(tmp_path / "params" / name).read_text() for name in names] == ["mine", "theirs"]


def test_faults_of_the_settings_come_before_any_work(multimer, fasta, tmp_path, monkeypatch):
    (guess,) = fs.predict(fasta(a=f"{X}:{Y}"), tmp_path / "guess", multimer, **ALONE)
    (hits := tmp_path / "hits.m8").write_text("101\t1abc_A" + "\t1" * 11)
    monkeypatch.setenv("FOLDSPEED_CACHE", str(hits))
    faults = {
        "in the same order": {"initial_guess": guess.structure_path, **ALONE},
        "no such folder": {"pdb_hit_file": hits, "local_pdb_path": tmp_path / "absent", **ALONE},
        "search_templates=True": {"templates": True},
        "server's address": {"host_url": "http://[bad"},
        "Set FOLDSPEED_CACHE": {"database": hits},
    }
    for message, settings in faults.items():
        with pytest.raises(fs.FoldspeedError, match=message):
            fs.predict(fasta(a=f"{Y}:{X}"), tmp_path / "out", multimer, **settings)
    assert not (tmp_path / "out").exists()


def test_hits_of_the_server_or_of_a_table_become_templates(multimer, fasta, tmp_path):
    write_structure(tmp_path / "1new.cif", [TRUTH], np.zeros(108))
    text, history = (tmp_path / "1new.cif").read_text(), "#\n_pdbx_audit_revision_history.revision_date {}\n#\n"
    structures = {"1new.cif": text + history.format("2022-01-01"), "1old.cif": text + history.format("1999-01-01")}
    hits = "".join(f"101\t{name}_A" + "\t1" * 11 + "\n" for name in ("1new", "1old", "1not", "../x"))
    jobs, settings = fasta(a=f"{TRUTH.sequence}:{Y}"), {"weights": multimer, "max_template_date": "2020-01-01"}
    with serving(MMseqs(hits=hits, structures=structures)) as url:
        (plain,) = fs.predict(jobs, tmp_path / "plain", host_url=url, **settings)
        (found,) = fs.predict(jobs, tmp_path / "out", host_url=url, search_templates=True, **settings)
    assert json.loads((tmp_path / "out/a_template_domain_names.json").read_text()) == {"A": ["1old_A"], "B": []}
    assert re.search(
        r"1new.cif: passed over, as its date is 2022(.|\n)*1not.cif", (tmp_path / "out/log.txt").read_text()
    )
    assert not np.allclose(found.chain.positions, plain.chain.positions, atol=1e-2)

    for name, content in (structures | {"hits.m8": hits.rpartition("101\t../x")[0]}).items():
        (tmp_path / name).write_text(content)
    settings |= {"alignments": tmp_path / "out/a.a3m", "pdb_hit_file": tmp_path / "hits.m8", "local_pdb_path": tmp_path}
    np.testing.assert_array_equal(
        fs.predict(jobs, tmp_path / "local", **settings)[0].chain.positions, found.chain.positions
    )


def test_a_local_database_gives_alignments_and_pairs_by_species(fasta, tmp_path):
    a, b = TRUTH.sequence, read_structure(CYTOCHROME[0].with_name("1A0J_A.pdb.gz"))[0].sequence
    entries = {
        "a OX=1": a[:50] + "WWW" + a[50:70] + "W" + a[71:],
        "other OX=1": X * 9,
        "b OX=1": b[:90] + b[95:],
        "b2 OX=2": b[9:],
    }
    (database := tmp_path / "db.fasta").write_text("".join(f">{name}\n{x}\n" for name, x in entries.items()))
    fs.predict(fasta(ab=f"{a}:{b}"), tmp_path / "out", database=database, msa_only=True)
    first, second = read_jobs(tmp_path / "out/ab.a3m").jobs[0].chains
    assert first.paired.deletions.sum(1).tolist() == [0, 3] and "-----" in decode(second.paired.rows[1])
    assert {decode(row).count("-") for row in second.alignment.rows} == {0, 5, 9}


def test_beyond_the_pdb_format_there_is_mmcif(multimer, fasta, tmp_path):
    (best,) = fs.predict(fasta(a=":".join(["GA"] * 64)), tmp_path / "out", multimer, **ALONE)
    assert best.structure_path.suffix == ".cif" and not list((tmp_path / "out").glob("*.pdb"))
    assert [x.id for x in MMCIFParser().get_structure("", best.structure_path)[0]][-3:] == ["9", "AA", "AB"]
    many = [
        Chain(TRUTH.sequence, TRUTH.positions, TRUTH.mask, name)
        for name, _ in zip(chain_ids(), range(125), strict=False)
    ]
    write_structure(tmp_path / "large.cif", many, np.zeros(125 * 108))
    assert gemmi.read_structure(str(tmp_path / "large.cif"))[0].count_atom_sites() == 125 * TRUTH.mask.sum() > 99_999


@pytest.mark.ci
def test_relaxing_removes_violations_and_keeps_the_fold():
    whole = [
        Chain(TRUTH.sequence[x], TRUTH.positions[x].copy(), TRUTH.mask[x], y)
        for x, y in ((slice(8, 18), "A"), (slice(92, 102), "B"))
    ]
    whole[0].positions[4] += 0.6
    assert violating(whole)[4]
    relaxed, more = relax(whole, Settings())
    assert not violating(relaxed).any() and {"OXT", "H"} <= {name for name, _ in more[19]}
    for before, after in zip(whole, relaxed, strict=True):
        assert np.linalg.norm(after.positions[:, 1] - before.positions[:, 1], axis=-1).mean() < 0.5


@pytest.mark.ci
def test_relaxed_files_are_written_for_the_best(multimer, fasta, tmp_path, monkeypatch):
    ranking, piece = sys.modules["foldspeed.predict.ranking"], slice(92, 98)
    real = Chain(TRUTH.sequence[piece], TRUTH.positions[piece], TRUTH.mask[piece])  # Random weights give a tangle.
    monkeypatch.setattr(ranking, "relax", lambda _, settings: relax([real], settings))
    (best,) = fs.predict(fasta(a=real.sequence), tmp_path, multimer, num_seeds=2, num_relax=1, **ALONE)
    assert "_relaxed_rank_001_" in best.structure_path.name and "_unrelaxed_" in best.others[0].structure_path.name
    assert "H" in {atom.element for atom in PDBParser().get_structure("", best.structure_path).get_atoms()}


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param({"devices": 2}, marks=pytest.mark.ci),
        pytest.param({"devices": 4, "dap": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_devices_share_the_jobs(multimer, fasta, tmp_path, plan):
    jobs = fasta(a=f"{TRUTH.sequence[:31]}:{Y}", b=X, c=f"{Y}:{Y}")
    settings = {
        "templates": TEMPLATES,
        "precision": "fp32",
        "device": "cpu",
        "save_pair_representations": True,
        **ALONE,
    }
    expected = fs.predict(jobs, tmp_path / "one", multimer, **settings)
    for one, other in zip(expected, fs.predict(jobs, tmp_path / "many", multimer, **settings, **plan), strict=True):
        np.testing.assert_allclose(other.chain.positions, one.chain.positions, atol=2e-3)
        assert other.score("multimer") == pytest.approx(one.score("multimer"), rel=1e-4)
    assert (tmp_path / "many/log.txt").read_text().count("Query 1/") == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_draws_with_no_network(multimer, fasta, tmp_path):
    fs.predict(fasta(a=f"{X}:{Y}"), tmp_path / "out", multimer, **ALONE)
    flags = "headless no-sandbox disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += f" disable-component-update dump-dom user-data-dir={tmp_path / 'browser'}"
    command = ["chromium", *(f"--{x}" for x in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    page = subprocess.run([*command, (tmp_path / "out/a.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert 'data-drawn="108"' in page.stdout and "<td>tiny_multimer_seed_000</td>" in page.stdout


def test_text_stays_text_in_the_page(tmp_path):
    name = "</script><script>alert(1)</script>@DATA@"
    report.write_page(tmp_path / "a.html", name, [report.Shown({"model": name}, [TRUTH], np.zeros(108), None)])
    assert (tmp_path / "a.html").read_text().count("<script") == 2
