import gzip
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import foldspeed as fs
from foldspeed.data import read_structure, server, write_structure
from foldspeed.data.index import Index
from foldspeed.protein.residues import decode
from foldspeed.train.gathering import gather
from foldspeed.train.settings import DatasetSettings, Plan, Run, ValidationSettings
from tests.support.complexes import globins
from tests.support.models import ALIGNMENTS, CYTOCHROME, STRUCTURES, TEMPLATES, small_config
from tests.support.runs import metrics
from tests.support.servers import MMseqs, serving

CONFIG, M8 = small_config(), "\t1\t100\t0\t0\t1\t100\t1\t100\t1e-9\t200\n"


@pytest.fixture
def gathered(data, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(server, "PAUSE", (0, 0))
    (tmp_path / "out").mkdir()

    def gathered(config=CONFIG, held=None, **settings):
        run = Run(dataset=DatasetSettings(**settings), validation=ValidationSettings(held))
        found = gather(data, tmp_path / "out", Plan(config, run), Index())[1]
        return {x.name: x for x in found.examples}

    return gathered


def rows_of(example, number=0):
    return [decode(x) for x in example.evidence(example.members[number].sequence).alignment.rows]


def templates_of(example):
    return [path.rpartition("/")[2] for path, *_ in example.members[0].templates]


def test_a_chain_with_no_alignment_is_left_out_loudly_unless_all_go_alone(data, gathered, tmp_path, caplog):
    (data / "c.a3m").unlink()
    fs.train(data, tmp_path / "run", preset=CONFIG, steps=0)
    assert "b.pdb.gz, chain A: left out, as no alignment" in caplog.text and "left out: 1 of 2" in caplog.text
    assert [len(rows_of(x)) for x in gathered(msa_mode="single_sequence").values()] == [1, 1]
    assert [len(rows_of(x)) for x in gathered(keep_unaligned=True).values()] == [19, 1]
    with pytest.raises(fs.InputError, match="typo: There is no such file"):
        gathered(alignments=str(data / "typo"))
    assert len(rows_of(gathered(alignments=str(ALIGNMENTS))["b:A"])) > 100


def test_a_database_is_searched_once_and_only_for_those_without(data, gathered, tmp_path, monkeypatch):
    (data / "d.a3m").unlink()
    (path := tmp_path / "db.fasta").write_text(f">tuna\n{read_structure(TEMPLATES[1])[0].sequence}\n")
    found = gathered(database=str(path))
    assert len(rows_of(found["a:A"])) == 2 and len(list(tmp_path.glob("out/alignments/*"))) == 1
    monkeypatch.delattr("foldspeed.data.database.Database.search")
    assert gathered(database=str(path)) == found


def test_the_server_gives_alignments_pairs_and_templates(data, gathered):
    write_structure(data / "pair.pdb", chains := globins("AB", slice(30)), np.zeros(60))
    (data / "d.a3m").unlink()
    files = {f"{x}.cif": gzip.decompress(y.read_bytes()) for x, y in (("1cih", CYTOCHROME[0]), ("1crj", TEMPLATES[0]))}
    with serving(answer := MMseqs(hits=f"101\t1cih_A{M8}101\t1crj_A{M8}", structures=files)) as url:
        found = gathered(fs.config.preset("tiny_multimer"), host_url=url, search_templates=True)
    first, second = (x.sequence for x in chains)
    query = found["a:A"].members[0].sequence
    assert answer.submitted == [("env", [query, first, second]), ("pairgreedy", sorted([first, second]))]
    assert rows_of(found["a:A"]) == [query, f"W{query[1:]}", f"E{query[1:]}"] and templates_of(found["a:A"]) == [
        "1crj.cif"
    ]
    assert decode(found["pair:A+B"].evidence(second).paired.rows[1]) == f"P{second[1:]}"


def test_no_sequence_is_sent_before_every_file_is_known_to_be_sound(data, gathered):
    (data / "d.a3m").write_text(">q\nMK5")
    with serving(answer := MMseqs()) as url, pytest.raises(fs.InputError, match=r"d\.a3m, line 2"):
        gathered(host_url=url)
    assert not answer.paths


def test_a_chain_never_gets_itself_as_a_template_under_any_name_or_in_part(data, gathered, tmp_path):
    atoms = [x for x in gzip.decompress(CYTOCHROME[0].read_bytes()).decode().splitlines(True) if x.startswith("ATOM")]
    (more := tmp_path / "more").mkdir()
    (more / "part.pdb").write_text("".join(x for x in atoms if 10 < int(x[22:26]) < 80 and int(x[22:26]) != 40))
    (cytochrome,) = read_structure(CYTOCHROME[0])
    for name, sequence in (
        ("tag", f"GPLGS{cytochrome.sequence[5:]}"),
        ("mutant", cytochrome.sequence.replace("W", "F")),
    ):
        write_structure(more / f"{name}.pdb", [replace(cytochrome, sequence=sequence)], np.full(108, 90))
    found = gathered(templates=(str(data), str(more), str(STRUCTURES)))
    assert templates_of(found["a:A"]) == ["d1crj__.pdb.gz", "d1lfma_.pdb.gz"]
    assert templates_of(found["b:A"]) == ["1ABI_H.pdb.gz"]
    assert {len(found["a:A"].batch(CONFIG, 0, step).get("template_mask", ())) for step in range(12)} == {0, 1, 2}


def test_what_is_held_out_is_nobodys_template(data, gathered):
    shutil.copy(STRUCTURES / "1ABI_H.pdb.gz", data)
    (data / "a.pdb.gz").unlink()
    settings = {"templates": (str(data),), "keep_unaligned": True, "cluster_identity": 0.6}
    assert [len(templates_of(x)) for x in gathered(**settings).values()] == [1, 1]
    assert sorted(len(templates_of(x)) for x in gathered(held=0.5, **settings).values()) == [0, 1]


def test_hits_come_from_a_table_up_to_a_date(gathered, tmp_path):
    for name, path, year in (("1aaa", TEMPLATES[0], 99), ("2bbb", TEMPLATES[1], 10), ("3ccc", CYTOCHROME[0], 99)):
        (tmp_path / f"{name}.pdb").write_bytes(b"REVDAT   1   01-JAN-%d\n" % year + gzip.decompress(path.read_bytes()))
    (tmp_path / "hits.m8").write_text("".join(f"a_A\t{x}_A{M8}" for x in ("3ccc", "2bbb", "1aaa", "4ddd")))
    settings = {"pdb_hit_file": str(tmp_path / "hits.m8"), "local_pdb_path": str(tmp_path)}
    assert templates_of(gathered(**settings)["a:A"]) == ["2bbb.pdb", "1aaa.pdb"]
    assert templates_of(gathered(**settings, max_template_date="2005-01-01")["a:A"]) == ["1aaa.pdb"]


def test_one_batch_may_mix_lengths_and_numbers_of_templates(data, tmp_path, caplog):
    caplog.set_level("INFO", "foldspeed")
    shutil.copy(STRUCTURES / "2sdf.pdb.gz", data)
    flags = {"crop": 70, "num_recycle": 0, "msa_mode": "single_sequence", "settings": {"dataset.sampling": "uniform"}}
    weights = fs.train(data, tmp_path / "out", preset="tiny", steps=2, batch_size=3, templates=TEMPLATES, **flags)
    assert (
        metrics(tmp_path / "out")[0]["grad_norm"] > 0 and fs.AlphaFold.from_file(weights).templates.output.weight.any()
    )
    for told in ("with templates: 1 of 3", "do train the confidence heads: ", "train no confidence head (NMR"):
        assert told in caplog.text


def test_a_folder_of_templates_that_cannot_be_read_is_named(data, tmp_path, monkeypatch, caplog):
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    (tmp_path / "known/locked").mkdir(parents=True)
    shutil.copy(TEMPLATES[1], tmp_path / "known")
    monkeypatch.setattr(os, "scandir", scandir)
    fs.train(data, tmp_path / "run", preset=CONFIG, steps=0, templates=[tmp_path / "known"])
    assert "locked: The folder cannot be read: Permission denied" in caplog.text
