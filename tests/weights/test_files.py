import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.weights import deepmind, save_weights, to_deepmind
from tests.support.models import ASSETS, example, small_config

ROOT = "alphafold/alphafold_iteration/"


@pytest.fixture
def model():
    return randomise(fs.AlphaFold(small_config()))


@pytest.fixture
def arrays(model, monkeypatch):
    """A small model under DeepMind's names, which stands in for its presets."""
    monkeypatch.setattr(deepmind, "preset", lambda name: replace(model.config, name=name))
    return {name: x.numpy().copy() for name, x in to_deepmind(model.state_dict(), model.config).items()}


def same_weights(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(x, b[name]) for name, x in a.items())


@pytest.mark.parametrize("name", ["model_1", "model_1_ptm", "model_3", "model_3_ptm"])
def test_names_and_shapes_are_those_that_deepminds_code_asks_for(name):
    manifest, config = json.loads((ASSETS / f"oracle/manifests/{name}.json").read_text()), fs.config.preset(name)
    found = to_deepmind(fs.AlphaFold.outline(config).state_dict(), config)
    assert {key: list(x.shape) for key, x in found.items()} == manifest
    assert deepmind.config_for(manifest, "weights.npz") == config


@pytest.mark.parametrize(
    ("tensors", "file", "expected"),
    [
        ("model_1_ptm", "params_model_2_ptm.npz", "model_2_ptm"),
        ("model_3", "MODEL_5.NPZ", "model_5"),
        ("model_3", "params_model_1_ptm.npz", "model_3"),
    ],
)
def test_the_files_name_decides_only_what_the_tensors_cannot(tensors, file, expected):
    assert (
        deepmind.config_for(json.loads((ASSETS / f"oracle/manifests/{tensors}.json").read_text()), file).name
        == expected
    )


def test_both_formats_give_back_the_model(model, arrays, tmp_path):
    model.save(tmp_path / "ours.bin")
    np.savez(tmp_path / "theirs.npz", **arrays)
    ours, theirs = (fs.AlphaFold.from_file(str(tmp_path / name)) for name in ("ours.bin", "theirs.npz"))
    assert same_weights(ours, model) and same_weights(theirs, model) and ours.config == model.config
    assert not ours.training and all(x.requires_grad and x.is_contiguous() for x in theirs.parameters())
    (tmp_path / "plain").touch()
    assert (tmp_path / "ours.bin").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_stored_file_of_version_1_predicts_as_it_did():
    model = fs.AlphaFold.from_file(ASSETS / "stored/run-v1")
    with torch.no_grad():
        atoms = model(example(model.config))["atom_positions"][:, 1]
    torch.testing.assert_close(
        atoms, torch.tensor(json.loads((ASSETS / "stored/run-v1-ca.json").read_text())), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
@pytest.mark.parametrize("fault", ["is missing", "is extra", "has shape", "holds NaN", "holds torch.int32"])
def test_a_tensor_at_fault_is_named(model, arrays, tmp_path, suffix, fault):
    path = tmp_path / f"weights.{suffix}"
    if suffix == "npz":
        tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
        name = ROOT + "evoformer/evoformer_iteration/msa_column_attention/attention//key_w"
    else:
        tensors, name = model.state_dict(), "evoformer.blocks.1.column_attention.key.weight"
    x = tensors[name]
    name += "2" * (fault == "is extra")
    # The same number of elements, so that a reshape would hide it.
    tensors[name] = {"has shape": x.flatten(-2), "holds NaN": x * torch.nan, "holds torch.int32": x.int()}.get(
        fault, x.clone()
    )
    if fault == "is missing":
        del tensors[name]
    np.savez(path, **tensors) if suffix == "npz" else save_weights(path, model.config, tensors)
    with pytest.raises(fs.InputError) as error:
        fs.AlphaFold.from_file(path)
    assert f"{name} {fault}" in str(error.value) and error.value.file == str(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, which is newer"),
        ({"kind": "checkpoint"}, "This is a checkpoint file"),
        ({"config": {"pair": {"depth": 3}}}, "config.pair.depth is not a setting"),
        ({"config": {"pair": {"width": "wide"}}}, "config.pair.width is 'wide'"),
        ({"config": {"pair": {"heads": 0}}}, "config.pair.heads is 0"),
        ({"config": {"msa": {"blocks": 10**9}}}, "config.msa.blocks is 1000000000"),
        ({"version": None}, "not written by foldspeed"),
    ],
)
def test_a_header_that_cannot_be_followed(model, tmp_path, change, message):
    model.save(path := tmp_path / "weights.safetensors")
    header = {"kind": "weights", "version": 1, "config": model.config.to_dict()} | change
    save_file(load_file(path), tmp_path / "changed", {"foldspeed": json.dumps(header)})
    with pytest.raises(fs.InputError, match=message):
        fs.AlphaFold.from_file(tmp_path / "changed")


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_file_that_is_cut_short(model, arrays, tmp_path, share):
    model.save(tmp_path / "a.safetensors")
    np.savez(tmp_path / "b.npz", **arrays)
    for path in tmp_path.iterdir():
        os.truncate(path, int(share * path.stat().st_size))
        with pytest.raises(fs.InputError, match="cut short" if share else "not a file of weights"):
            fs.AlphaFold.from_file(path)


def test_other_kinds_of_file_are_named_and_never_unpickled(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Marks()}, tmp_path / "openfold.pt")
    np.savez(tmp_path / "objects.npz", **{ROOT + "x": np.array([Marks()])})
    np.savez(
        tmp_path / "multimer.npz",
        **{
            ROOT + "evoformer/~_relative_encoding/position_activations//bias": np.ones(1),
            ROOT + "a/left_gate//bias": np.ones(1),
        },
    )
    np.savez(tmp_path / "other.npz", x=np.ones(1))
    files = {
        "openfold.pt": "PyTorch checkpoint",
        "objects.npz": "damaged",
        "multimer.npz": "multimer v1 or v2",
        "other.npz": "no AlphaFold parameters",
        "absent.npz": "no such file",
        ".": "holds 4 files of weights",
    }
    for name, message in files.items():
        with pytest.raises(fs.InputError, match=message):
            fs.AlphaFold.from_file(tmp_path / name)
    assert not (tmp_path / "ran").exists()
