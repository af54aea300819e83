"""A kernel with a fault in its source, and a process that has found out nothing about its card."""

import importlib.util
from pathlib import Path

import pytest

from foldspeed.ops import backends
from foldspeed.ops.triton import cards, findings, trust

# In the transition: the first tile of hidden units is left out; ReLU lets some gradient through; a name is wrong.
FAULTS = {
    "forward": (
        "tl.float32)\n    for start in range(0, HIDDEN, BN)",
        "tl.float32)\n    for start in range(BN, HIDDEN, BN)",
    ),
    "backward": ("tl.where(hidden <= 0, 0.0, d_hidden)", "tl.where(hidden <= -0.1, 0.0, d_hidden)"),
    "compile": ("tl.debug_barrier()", "tl.no_such_thing()"),
}


@pytest.fixture
def forgetful(tmp_path, monkeypatch):
    """`auto` would like `triton` wherever the tests run that. It gives a function that forgets what is not on disk."""
    from foldspeed.ops.triton import launching, replay

    def forget():
        for cached in (cards.card, findings.findings, trust.doubt):
            cached.cache_clear()
        backends._warned.clear()
        launching._chosen.clear()
        replay._records.clear()

    monkeypatch.setenv("FOLDSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(backends.FUSED, "cpu", "triton")
    forget()
    yield forget
    forget()


@pytest.fixture
def planted(forgetful, tmp_path, monkeypatch):
    from foldspeed.ops.triton import tokenwise

    def plant(fault):
        source, (right, wrong) = Path(tokenwise.kernels.__file__).read_text(), FAULTS[fault]
        assert source.count(right) == 1
        (path := tmp_path / "faulty.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("faulty", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(tokenwise, "kernels", module)

    return plant
