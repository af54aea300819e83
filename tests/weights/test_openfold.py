"""OpenFold's checkpoints, and the multimer's layouts."""

import argparse
import importlib
import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.weights import deepmind, openfold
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
