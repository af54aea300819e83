import shutil

import pytest

from tests.support.models import ALIGNMENTS, CYTOCHROME, STRUCTURES


@pytest.fixture
def data(tmp_path):
    """Two proteins, under names that say nothing of which alignment is whose."""
    folder = tmp_path / "data"
    folder.mkdir()
    files = (*CYTOCHROME, STRUCTURES / "1A0J_A.pdb.gz", ALIGNMENTS / "1A0J_A.a3m")
    for path, name in zip(files, ("a.pdb.gz", "d.a3m", "b.pdb.gz", "c.a3m"), strict=True):
        shutil.copy(path, folder / name)
    return folder


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing takes longer than these runs do."""
    if "plots" not in request.node.name:
        monkeypatch.setattr("foldspeed.report.plot_curves", lambda *_: None)
