"""OpenFold's checkpoints, and the multimer's layouts."""

import argparse
import importlib
import os
import re
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.utils.serialization
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.weights import deepmind, openfold
from foldspeed.weights.unpickling import read_pickled
from tests.assets.oracle import seeded_params


def as_version_1(state):
    changes = [(r"(?<=\d\.)pair_stack\.", "core."), (r"\.(msa_transition|outer_product_mean)", r".core.\1")]
    changes += [("^template_embedder.", ""), ("template_single", "template_angle"), (r"_points\.linear", "_points")]
    for old, new in changes:
        state = {re.sub(old, new, name): x for name, x in state.items()}
    return state


def fused(state):
    both = {
        x.replace("_a_", "_ab_"): torch.cat([state[x], state[x.replace("_a_", "_b_")]]) for x in state if "_a_" in x
    }
    return {name: x for name, x in state.items() if not re.search("_[ab]_", name)} | both


class Settings(dict):
    pass


@pytest.mark.parametrize("kind", ["released", "lightning", "live", "deepspeed"])
def test_every_kind_of_checkpoint_loads_and_nothing_in_it_runs(kind, tmp_path, monkeypatch):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    config = replace(fs.config.preset("tiny"), name="model_2_ptm")
    monkeypatch.setitem(fs.config.PRESETS, config.name, config)
    expected = randomise(fs.AlphaFold(config)).state_dict()
    state = openfold.to_openfold(expected)
    others = {"hyper_parameters": Settings(a=argparse.Namespace(b={1}), c=np.ones(2)), "callbacks": [Marks()]}
    content = {
        "released": as_version_1(state),
        "lightning": others
        | {"ema": {"params": fused(state)}, "state_dict": {f"model.{x}": 0 * y for x, y in state.items()}},
        "live": others | {"state_dict": {f"model.{name}": torch.nn.Parameter(x) for name, x in state.items()}},
        "deepspeed": {"module": {f"_forward_module.model.{name}": x for name, x in state.items()}},
    }[kind]
    path = tmp_path / ("step9/mp_rank_00_model_states.pt" if kind == "deepspeed" else "model_2.ckpt")
    path.parent.mkdir(exist_ok=True)
    torch.save(content, path)
    if kind == "deepspeed":
        (tmp_path / "latest").write_text("step9\n")
        monkeypatch.setitem(fs.config.PRESETS, "model_1_ptm", config)
    assert_close(fs.AlphaFold.from_file(tmp_path).state_dict(), expected, rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()


def test_the_multimers_layouts_go_there_and_back():
    state = (model := randomise(fs.AlphaFold.from_preset("tiny_multimer"))).state_dict()
    assert_close(
        deepmind.from_deepmind(deepmind.to_deepmind(state, model.config), model.config), dict(state), rtol=0, atol=0
    )


@pytest.mark.slow
def test_against_openfolds_own_import_of_deepminds_weights(tmp_path):
    """By hand, with a checkout of OpenFold on PYTHONPATH."""
    importlib.import_module("benchmarks.host_blocks")
    pytest.importorskip("openfold")
    np.savez(path := tmp_path / "params_model_1_ptm.npz", **seeded_params.seeded_params("model_1_ptm", 0))
    config = importlib.import_module("openfold.config").model_config("model_1_ptm")
    model = importlib.import_module("openfold.model.model").AlphaFold(config)
    importlib.import_module("openfold.utils.import_weights").import_jax_weights_(model, path, "model_1_ptm")
    torch.save({"ema": {"params": model.state_dict()}, "config": config}, tmp_path / "a.ckpt")
    assert_close(*(fs.AlphaFold.from_file(x).state_dict() for x in (tmp_path / "a.ckpt", path)), rtol=0, atol=0)
    exported = torch.load(fs.convert(path, tmp_path / "ours.pt"), weights_only=True)
    assert_close(exported, dict(model.state_dict()), rtol=0, atol=0)


def test_a_damaged_tensor_is_refused_and_a_file_with_no_checksums_is_read(tmp_path):
    torch.save({"a": (x := torch.arange(9.0))}, path := tmp_path / "x.pt")
    path.write_bytes(path.read_bytes().replace(x.numpy().tobytes(), (x + 1).numpy().tobytes()))
    with pytest.raises(fs.InputError, match="damaged"):
        read_pickled(path)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"a": x}, path)
    assert_close(read_pickled(path), {"a": x})


@pytest.mark.parametrize("pickled", [b"\x80\x02}r\xff\xff\xff\x7f.", b"\x80\x05\x96" + bytes(4) + b"\x09\0\0\0."])
def test_a_small_pickle_cannot_ask_for_gigabytes(pickled, tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickled)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("It was unpickled."))
    with pytest.raises(fs.InputError, match="damaged"):
        read_pickled(path)


def test_a_tensor_that_repeats_one_value_is_no_weight(tmp_path):
    torch.save({"a": torch.zeros(1).expand(10**6, 10**6)}, path := tmp_path / "x.pt")
    assert not isinstance(read_pickled(path)["a"], torch.Tensor)
