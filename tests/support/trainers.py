"""Lightning's Trainers on ranks that exist already, and small modules for them."""

import importlib
import logging
import warnings

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from foldspeed.lightning import FoldspeedStrategy

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
PLAN = {"layers.0": "paired_column", "layers.2": "paired_row", "layers.4": "row"}


class Started:
    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank() if dist.is_initialized() else 0


def trainer(plan=None, package=pl, **settings):
    """With no plan, a plain one on one device, which any rank may run by itself."""
    for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="(pytorch_)?lightning")  # Advice on loaders, logging and spellings.
    settings = QUIET | {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0} | settings
    if plan is not None:
        settings["devices"] = dist.get_world_size() if dist.is_initialized() else 1
        settings["strategy"] = plan if isinstance(plan, str) else FoldspeedStrategy(**plan)
        environments = importlib.import_module(f"{package.__name__}.plugins.environments")
        settings["plugins"] = [type("Environment", (Started, environments.LightningEnvironment), {})()]
    return package.Trainer(**settings)


def points(count, seed=0):
    """Three clouds in 32 dimensions."""
    centres = torch.randn(3, 32, generator=torch.Generator().manual_seed(7))
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(centres[labels] + 2 * noise, labels)


def loader(own, count=24, seed=0, batch=4):
    """Batches of 4 in order, over all ranks."""
    place = own.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    sampler = DistributedSampler(data := points(count, seed), shuffle=False, **place)
    return DataLoader(data, batch // place["num_replicas"], sampler=sampler)


def layers():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        hidden = [x for _ in range(3) for x in (nn.Linear(32, 32), nn.Tanh())]
        return nn.Sequential(*hidden, nn.Linear(32, 3))


class Steps:
    """A classifier of four linear layers."""

    def __init__(self, optimizer=lambda x: torch.optim.SGD(x, lr=0.1, momentum=0.5), scheduled=False):
        super().__init__()
        self.make, self.scheduled, self.layers, self.seen = optimizer, scheduled, None, []

    def build(self):
        self.layers = self.layers or layers()

    def forward(self, x):
        return self.layers(x)

    def score(self, batch, name):
        logits = self(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        figures = {f"{name}_accuracy": (logits.argmax(1) == batch[1]).float().mean(), f"{name}_loss": loss}
        self.log_dict(figures, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def training_step(self, batch, _):
        return self.score(batch, "train")

    def validation_step(self, batch, _):
        self.score(batch, "val")

    def test_step(self, batch, _):
        self.score(batch, "test")

    def predict_step(self, batch, _):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = self.make([x for x in self.parameters() if x.requires_grad])
        schedule = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), "interval": "step"}
        return ([optimizer], [schedule]) if self.scheduled else optimizer


class Classifier(Steps, pl.LightningModule):
    def configure_model(self):
        self.build()
