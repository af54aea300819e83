"""The estimate of memory, against the bytes that torch allocates. Those are the same on every run."""

import itertools
from dataclasses import replace

import pytest
import torch

import foldspeed as fs
from foldspeed.bench.subjects import made_up_protein
from foldspeed.features import prediction_features, training_features
from foldspeed.model import Footprint
from foldspeed.ops import autocast, shards, tiled


def peak_of(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def narrow_config(clusters, extra_rows):
    """The proportions of the real model, at a quarter of its widths."""
    config = fs.config.preset("model_1_ptm")
    pair = replace(config.pair, width=32, triangle_width=32, head_width=8)
    return replace(
        config,
        pair=pair,
        msa=replace(config.msa, blocks=4, width=64, head_width=8, outer_width=8),
        extra_msa=replace(config.extra_msa, blocks=1, width=16, head_width=2, outer_width=8),
        templates=replace(config.templates, blocks=1, pair=replace(pair, width=16, triangle_width=16, head_width=4)),
        structure=replace(config.structure, layers=2, width=48),
        features=replace(config.features, clusters=clusters, extra_rows=extra_rows, block_deletion=False),
    )


def allocated(need):
    model = fs.accelerate(fs.AlphaFold(need.config), need.backend).train(need.training)
    chain, alignment = made_up_protein(need.residues, need.rows)
    arguments = {"config": need.config.features, "templates": [chain] * need.templates, "recycles": need.recycles}
    batch = (
        training_features(chain, alignment, **arguments)
        if need.training
        else prediction_features(alignment, **arguments)
    )
    for x in model.parameters():
        x.grad = torch.zeros_like(x)

    def run():
        with torch.set_grad_enabled(need.training), autocast(need.dtype):
            out = model(batch, logits=need.training)
        if need.training:
            total, out = fs.AlphaFoldLoss(need.config)(out, batch)
            total.backward()

    return peak_of(run) + sum(x.nbytes for x in batch.values())


def _cases():
    for backend, training in itertools.product(("native", "tiled", "reference"), (False, True)):
        for rows, templates in ((1, 0), (8, 4), (400, 0)):
            quick = backend == "native" and (rows == 400) == training and rows > 1
            yield pytest.param(backend, training, rows, templates, marks=() if quick else pytest.mark.slow)


def ratio(monkeypatch, *arguments):
    need = Footprint(narrow_config(64, 256), *arguments)
    # Tiles are as small beside this pair as beside a long chain's. In training they count for less, and take longer.
    monkeypatch.setattr(tiled, "CPU_TILE", 2**19 if need.training else 2**14)
    monkeypatch.setattr(shards, "GROUP_BYTES", 2**16)
    return need.tensors() / allocated(need)


@pytest.mark.parametrize(("backend", "training", "rows", "templates"), list(_cases()))
def test_the_estimate_is_near_the_peak(backend, training, rows, templates, monkeypatch):
    assert 0.85 < ratio(monkeypatch, backend, torch.float32, 128, rows, templates, 1, training) < 1.25


@pytest.mark.slow
@pytest.mark.parametrize(("training", "residues"), [(False, 256), (True, 128)])
def test_the_estimate_in_bfloat16(training, residues, monkeypatch):
    assert 0.85 < ratio(monkeypatch, "native", torch.bfloat16, residues, 400, 4, 1, training) < 1.25


def test_a_long_chain_takes_under_three_pair_tensors_beyond_its_msa(monkeypatch):
    monkeypatch.setattr(tiled, "CPU_TILE", 2**14)
    monkeypatch.setattr(shards, "GROUP_BYTES", 2**16)
    need = Footprint(narrow_config(1, 1), "native", torch.float32, 192, 1, 0, 1)
    assert allocated(need) < 3 * 192**2 * need.config.pair.width * 4


@pytest.mark.parametrize("free", [-1, 0, 3e8, 4e9, 6e10])
def test_the_refusal_names_the_longest_chain_that_fits(free):
    need = Footprint(fs.config.preset("model_1_ptm"), "native", torch.float32, 10_000, 6000, 4, 3)
    longest = int(need.shortfall(free, "Cut it").split("enough for ")[1].split(".")[0])
    assert replace(need, residues=longest + 1).shortfall(free, "")
    assert (longest == 0 and free <= 0) or replace(need, residues=longest).shortfall(free, "") is None
