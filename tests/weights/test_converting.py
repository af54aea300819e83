from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import foldspeed as fs
from foldspeed.cli import app
from foldspeed.nn.base import randomise
from foldspeed.weights import to_deepmind
from tests.assets.oracle import seeded_params

MODELS = {"model_1_ptm": ("tiny", (".pt", ".safetensors")), "model_1_multimer_v3": ("tiny_multimer", (".safetensors",))}


@pytest.mark.parametrize("is_full", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_deepminds_file_comes_back_bit_for_bit(name, is_full, tmp_path, monkeypatch):
    small, endings = MODELS[name]
    if is_full:
        arrays = seeded_params.seeded_params(name, 0)
    else:
        monkeypatch.setitem(fs.config.PRESETS, name, config := replace(fs.config.preset(small), name=name))
        arrays = {x: y.numpy() for x, y in to_deepmind(randomise(fs.AlphaFold(config)).state_dict(), config).items()}
    np.savez(path := tmp_path / "first.npz", **arrays)
    for ending in (*endings, ".NPZ"):
        source, path = path, tmp_path / f"params/next{ending}"
        assert CliRunner().invoke(app, ["convert", str(source), str(path)], catch_exceptions=False).exit_code == 0
        source.unlink()
    with np.load(path) as found:
        assert {*found} == {*arrays}
        for key, x in arrays.items():
            np.testing.assert_array_equal(found[key], x, strict=True)
    path.unlink()


@pytest.mark.parametrize(
    ("preset", "target", "message"),
    [
        ("tiny", "a.npz", "other sizes than DeepMind's"),
        ("tiny", "a.pt", "other sizes than OpenFold's"),
        ("tiny_multimer", "a.pt", "Only a monomer's"),
        ("tiny", "a.ckpt", "names no format"),
        ("tiny", "own.safetensors", "--overwrite"),
        ("tiny", "own.safetensors/a.safetensors", "cannot be written"),
    ],
)
def test_what_could_not_be_used_is_not_written(tmp_path, preset, target, message):
    fs.AlphaFold.from_preset(preset).save(source := tmp_path / "own.safetensors")
    with pytest.raises(fs.InputError, match=message):
        fs.convert(source, tmp_path / target)
    assert list(tmp_path.iterdir()) == [source]
