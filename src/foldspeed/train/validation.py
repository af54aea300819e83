"""Scoring the averaged weights on examples that training never sees."""

import hashlib
import statistics
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from foldspeed.features import Batch, to_device
from foldspeed.model.loss.copies import with_nearest_copies
from foldspeed.ops import autocast
from foldspeed.parallel.world import World
from foldspeed.protein.docking import dockq
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import lddt, rmsd, tm_score
from foldspeed.train.batches import batches
from foldspeed.train.settings import ValidationSettings
from foldspeed.train.trainer import Trainer

if TYPE_CHECKING:
    from foldspeed.data import Example

SCORES = {"lddt_ca": "lDDT-Cα", "tm_score": "TM-score", "rmsd": "RMSD", "dockq": "DockQ"}
_CA = ATOM_INDEX["CA"]


def scores_of(atoms: Tensor, batch: Batch) -> dict[str, float]:
    """Of predicted atoms [n, 37, 3], over all chains together. DockQ is there if the truth has an interface."""
    if not atoms.isfinite().all():
        return {"lddt_ca": 0.0, "tm_score": 0.0}
    batch = with_nearest_copies(atoms, batch)
    true, mask = batch["all_atom_positions"], batch["all_atom_mask"]
    alphas = atoms[:, _CA], true[:, _CA], mask[:, _CA]
    found = {"lddt_ca": float(lddt(*alphas)), "tm_score": float(tm_score(*alphas)), "rmsd": float(rmsd(*alphas))}
    docked = dockq(atoms, true, mask, batch["asym_id"], batch["atom37_atom_exists"]) if "asym_id" in batch else None
    return found if docked is None else found | {"dockq": docked}


def worth(record: dict[str, Any]) -> float:
    """What makes weights the best."""
    return statistics.fmean(record[name] for name in ("lddt_ca", "dockq") if name in record)


def validate(
    trainer: Trainer, examples: Sequence["Example"], settings: ValidationSettings, world: World
) -> dict[str, Any]:
    """-> a line of validation.jsonl. Every rank calls it, and makes as many passes as any other."""
    config, device = trainer.model.config, trainer.model.device
    config = replace(config, features=replace(config.features, crop=settings.crop, block_deletion=False))
    own, groups = trainer.place
    numbers = [min(start + own, len(examples) - 1) for start in range(0, len(examples), groups)]
    draw = {"seed": settings.seed, "step": 0, "recycles": config.features.most_drawn, "best": True}
    found = {}
    with (
        trainer.averaged() as model,
        closing(batches(((examples[i], draw | {"index": i}) for i in numbers), config, device)) as made,
    ):
        for number, batch in zip(numbers, made, strict=True):
            with autocast(trainer.dtype, device):
                atoms = model(batch, logits=False)["atom_positions"]
            found[number] = scores_of(atoms.cpu(), to_device(batch, "cpu"))
    found = {number: x for each in world.gather(found) for number, x in each.items()}
    each = {example.name: found[number] for number, example in enumerate(examples)}
    means = {name: statistics.fmean(some) for name in SCORES if (some := [x[name] for x in each.values() if name in x])}
    described = [settings.seed, settings.crop, *(x.content for x in examples)]
    return {
        "step": trainer.steps,
        **means,
        "set": hashlib.sha256(str(described).encode()).hexdigest()[:16],
        "examples": each,
    }
