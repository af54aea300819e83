import pytest

import foldspeed as fs
from foldspeed.nn.base import randomise


@pytest.fixture(scope="session")
def multimer(tmp_path_factory):
    path = tmp_path_factory.mktemp("multimer") / "weights.safetensors"
    randomise(fs.AlphaFold.from_preset("tiny_multimer")).save(path)
    return path


@pytest.fixture(autouse=True)
def _own_searches(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("foldspeed.data.server.PAUSE", (0, 0))


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """They would take most of the time."""
    if "plots" not in request.node.name:
        monkeypatch.setattr("foldspeed.report.can_plot", lambda: False)
