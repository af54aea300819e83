"""Models and examples on which a wrong result shows."""

from dataclasses import replace
from pathlib import Path

import torch

import foldspeed as fs

ASSETS = Path(__file__).parents[1] / "assets"
STRUCTURES, ALIGNMENTS = ASSETS / "packaged/structures", ASSETS / "packaged/alignments"
CYTOCHROME = STRUCTURES / "d1cih__.pdb.gz", ALIGNMENTS / "d1cih__.a3m"
TEMPLATES = [STRUCTURES / "d1crj__.pdb.gz", STRUCTURES / "d1lfma_.pdb.gz"]


def with_features(config, **changes):
    config = fs.config.preset(config) if isinstance(config, str) else config
    return replace(config, features=replace(config.features, **changes))


def small_config(**features):
    """`tiny` with every loss, every dropout and activation checkpointing on, and a short crop."""
    tiny = with_features("tiny", **({"crop": 14, "clusters": 5, "extra_rows": 4} | features))
    return replace(
        tiny,
        pair=replace(tiny.pair, dropout=0.25),
        msa=replace(tiny.msa, blocks=2, dropout=0.15),
        extra_msa=replace(tiny.extra_msa, dropout=0.15),
        templates=replace(tiny.templates, pair=replace(tiny.templates.pair, dropout=0.25)),
        structure=replace(tiny.structure, layers=2, dropout=0.1),
        loss=replace(tiny.loss, violation=1.0),
        train=replace(tiny.train, checkpoint_activations=True),
    )


def example(config, templates=TEMPLATES, recycles=1, seed=0):
    batch = fs.load_example(*CYTOCHROME, config, seed, templates=templates, recycles=recycles)
    return batch | {"dropout_seed": torch.tensor(seed + 7)}


def gradients(model, batch):
    model.zero_grad()
    total, _ = fs.AlphaFoldLoss(model.config)(model(batch), batch)
    total.backward()
    return total.detach(), {name: x.grad for name, x in model.named_parameters()}
