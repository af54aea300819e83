from pathlib import Path

import pytest

from foldspeed.data import read_structure


@pytest.fixture(scope="session")
def packaged():
    return Path(__file__).parents[1] / "assets" / "packaged"


@pytest.fixture(scope="session")
def cytochrome(packaged):
    return read_structure(packaged / "structures" / "d1cih__.pdb.gz")[0]


@pytest.fixture
def write(tmp_path):
    """Write text or bytes under the test's folder, and give the path."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
