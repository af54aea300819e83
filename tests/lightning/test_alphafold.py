"""AlphaFold under the strategy, against `foldspeed train` on one device."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from torch.nn.utils import parameters_to_vector

import foldspeed as fs
from foldspeed.lightning import AlphaFoldModule
from foldspeed.nn.base import randomise
from tests.support.models import small_config, with_features
from tests.support.ranks import on_ranks
from tests.support.trainers import trainer

ROOT = Path(__file__).parents[2]
DEMO, STEPS = ROOT / "examples/demo", 6


def fit(folder, plan, steps, each, package=pl, **settings):
    class Losses(package.Callback):
        def on_train_batch_end(self, own, *_):
            losses.append(own.callback_metrics["loss"].item())

    losses = []
    module = AlphaFoldModule.for_package(package.__name__)(fs.AlphaFold.from_file(folder / "start.safetensors"), DEMO)
    own = trainer(plan, package, callbacks=[Losses()], max_epochs=-1, max_steps=steps, accumulate_grad_batches=each)
    own.fit(module, **settings)
    return own, module, torch.tensor(losses).view(-1, each).mean(1).tolist()


def same_as_the_command(folder, plan, each, package="lightning.pytorch"):
    expected = [json.loads(line)["loss"] for line in (folder / "one/metrics.jsonl").read_text().splitlines()]
    own, _, first = fit(folder, plan, 2, each, sys.modules[package])
    own.save_checkpoint(folder / "half.ckpt")
    _, module, rest = fit(folder, plan, STEPS, each, sys.modules[package], ckpt_path=folder / "half.ckpt")
    assert first + rest == pytest.approx(expected, rel=1e-3) and expected[0] != pytest.approx(expected[-1], rel=1e-2)
    module.save_weights(folder / "average.safetensors")
    names = ("start.safetensors", "average.safetensors", "one/weights.safetensors")
    start, found, wanted = (fs.AlphaFold.from_file(folder / name) for name in names)
    start, *ends = (parameters_to_vector(x.parameters()) for x in (start, found, wanted))
    assert torch.dist(*ends) < 1e-2 * torch.dist(start, ends[1])  # Adam makes steps of some gradients that are noise.
    assert type(module).load_from_checkpoint(folder / "half.ckpt").model.config == wanted.config


def reference(folder, config):
    randomise(fs.AlphaFold(config)).save(folder / "start.safetensors")
    settings = {"steps": STEPS, "batch_size": 2, "precision": "fp32", "device": "cpu"}
    fs.train(DEMO, folder / "one", weights=folder / "start.safetensors", preset=config, **settings)  # Its own recipe.


@pytest.mark.slow
def test_tiny_with_dap_has_one_devices_losses(tmp_path):
    reference(tmp_path, with_features("tiny", crop=21))
    on_ranks(2, partial(same_as_the_command, tmp_path, {"dap": 2}, 2))


@pytest.mark.slow
def test_other_plans_with_dropout_and_recycling(tmp_path):
    reference(tmp_path, replace(small_config(), train=replace(small_config().train, learning_rate=3e-3)))
    same_as_the_command(tmp_path, None, 2, pytorch_lightning.__name__)
    plans = [({"zero": 3, "offload": True}, 1), ({"dap": 2, "zero": 1}, 2), ({}, 1)]
    on_ranks(2, *(partial(same_as_the_command, tmp_path, *x) for x in plans))


@pytest.mark.slow
def test_the_example_starts_its_own_ranks(tmp_path):
    flags = ["--steps", "2", "--devices", "2", "--dap", "2", "--zero", "3", "--precision", "16-mixed"]
    subprocess.run([sys.executable, ROOT / "examples/lightning_training.py", DEMO, tmp_path, *flags], check=True)
    assert fs.AlphaFold.from_file(tmp_path / "weights.safetensors").config.name == "tiny"
