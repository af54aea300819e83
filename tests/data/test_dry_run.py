import json
import shutil
import subprocess
import sys

import pytest

from foldspeed.data import survey


def test_the_json_object(write):
    path = write("x.fasta", ">a\nMKT\n>ab\nMKT:GSH:MKT\n>c\nGSH\n")
    found = survey(path, write("msa.a3m", ">q\nMKT\n>q\nMKT\n")).to_json()
    mkt, gsh = {"sequence": "MKT", "copies": 1, "msa_rows": 2}, {"sequence": "GSH", "copies": 1, "msa_rows": 0}
    assert list(found) == ["jobs", "structures", "problems"]
    assert found["jobs"] == [
        {"name": "a", "chains": [mkt]},
        {"name": "ab", "chains": [{**mkt, "copies": 2}, gsh]},
        {"name": "c", "chains": [gsh]},
    ]
    problems = [(problem["file"], problem["message"][:7]) for problem in found["problems"]]
    assert problems == [(str(path), "line 3:"), (str(path), "line 5:")]


def test_a_structure_file(packaged, cytochrome):
    chains = [{"id": "A", "sequence": cytochrome.sequence, "resolved": 108}]
    found = survey(packaged / "structures" / "d1cih__.pdb.gz").to_json()
    assert json.loads(json.dumps(found)) == {
        "jobs": [],
        "structures": [{"name": "d1cih__", "chains": chains}],
        "problems": [],
    }


def test_a_training_folder(packaged):
    found = survey(packaged)
    used = sum(x.is_used for x in found.chains)
    assert (len(found.jobs), len(found.structures), used, found.problems) == (8, 8, 16, [])
    assert any("2sdf" in note for note in found.notes)


def test_structures_alone_are_fine_but_not_with_only_wrong_alignments(packaged, tmp_path):
    shutil.copy(packaged / "structures" / "d1crj__.pdb.gz", tmp_path)
    assert not survey(tmp_path).problems
    shutil.copy(packaged / "alignments" / "d1cih__.a3m", tmp_path)
    assert "nothing to train on" in survey(tmp_path).problems[0].message


@pytest.mark.parametrize("name", ["gone", "gone.pdb", ".", "notes.txt"])
def test_nothing_readable_is_a_problem(write, tmp_path, name):
    write("notes.txt", "Buy milk")
    assert [problem.file for problem in survey(tmp_path / name).problems] == [str(tmp_path / name)]


def test_a_dry_run_does_not_import_torch(packaged):
    code = "import sys, foldspeed.data as d; assert d.survey(sys.argv[1]).chains and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, packaged], check=True)
