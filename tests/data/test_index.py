import json
import os
import shutil

import pytest

from foldspeed.data import index, read_training_set, survey


@pytest.fixture
def folder(packaged, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "FEWEST_KEPT", 2)
    monkeypatch.setattr(index, "cores", lambda: 1)
    (tmp_path / "set").mkdir()
    for name in ("structures/d1cih__.pdb.gz", "structures/d1crj__.pdb.gz", "alignments/d1cih__.a3m"):
        shutil.copy(packaged / name, tmp_path / "set")
    return tmp_path / "set"


@pytest.fixture
def read(monkeypatch):
    names, summarise = [], index._summarise
    monkeypatch.setattr(index, "_summarise", lambda x: names.extend(y[0].rpartition("/")[2] for y in x) or summarise(x))
    return names


def test_only_what_has_changed_is_read_again(folder, read, monkeypatch):
    first = read_training_set(folder)
    with monkeypatch.context() as patch:
        patch.delattr("foldspeed.data.training._near")
        assert read_training_set(folder) == first and len(read) == 3
    path, times = folder / "d1cih__.a3m", (folder / "d1cih__.a3m").stat()
    path.write_text(path.read_text().replace("-", "W"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As rsync and cp -p leave it.
    assert read_training_set(folder).fingerprint != first.fingerprint and read[3:] == [path.name]


def test_a_refused_file_is_refused_each_time(folder):
    (folder / "cut.pdb").write_text("ATOM      1  N\n")
    assert [len(read_training_set(folder).problems) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"foldspeed": "0.0.0", "files": 1}'])
def test_a_damaged_or_older_index_is_made_again(folder, text):
    first = read_training_set(folder)
    (path,) = folder.parent.glob("cache/index-1/*.json")
    path.write_text(text)
    assert read_training_set(folder) == first and json.loads(path.read_text())["version"] == 1


def test_it_works_with_no_cache_and_says_so(folder, caplog):
    (folder.parent / "cache").write_text("A file.")
    assert read_training_set(folder).examples and "Set FOLDSPEED_CACHE" in caplog.text


def test_what_was_read_before_ctrl_c_is_kept(folder, read, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("foldspeed.data.training._near", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        read_training_set(folder)
    assert read_training_set(folder).examples and len(read) == 3


def test_workers_find_the_same(folder, monkeypatch):
    (folder / "cut.pdb").write_text("ATOM      1  N\n")
    alone = survey(folder).to_json()
    shutil.rmtree(folder.parent / "cache")
    monkeypatch.setattr(index, "cores", lambda: 2)
    monkeypatch.setattr(index, "_AT_ONCE", 1)
    monkeypatch.setattr(index, "FEWEST_KEPT", 1)
    assert survey(folder).to_json() == alone
