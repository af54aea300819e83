"""AlphaFold's training recipe as a LightningModule."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foldspeed.config import Config, TrainConfig
from foldspeed.errors import SettingError, raise_problems
from foldspeed.features import Batch
from foldspeed.files import AnyPath
from foldspeed.lightning.packages import PACKAGES, joined
from foldspeed.model import AlphaFold, AlphaFoldLoss
from foldspeed.optim import HybridAdam
from foldspeed.parallel.parts import local
from foldspeed.train.batches import Order, feed, usual_workers
from foldspeed.train.trainer import learning_rate, weighted
from foldspeed.weights import save_weights

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule
else:
    LightningModule = object  # `joined` puts that of the user's package behind ours.


class _AlphaFoldModule(LightningModule):
    """`foldspeed train`'s recipe, under any strategy. A batch is one example, as `load_example` gives it.

    `model` is an AlphaFold, the name of a preset, or a configuration's dictionary. With `data`, a folder as for
    `foldspeed train`, `fit` needs no loader: a step takes `accumulate_grad_batches` examples on each data rank, drawn
    from `seed` and the step. The recipe clips the gradients, unless the Trainer has a `gradient_clip_val`.
    """

    def __init__(self, model: AlphaFold | str | dict[str, Any], data: AnyPath | None = None, seed: int = 0) -> None:
        super().__init__()
        if not isinstance(model, AlphaFold):
            model = AlphaFold.from_preset(model) if isinstance(model, str) else AlphaFold(Config.from_dict(model))
        self.model, self.loss, self.data, self.seed = model.train(), AlphaFoldLoss(model.config), data, seed
        self._set_hparams({"model": model.config.to_dict(), "data": data and os.fspath(data), "seed": seed})

    @classmethod
    def for_package(cls, package: str) -> Any:
        """This class, for "lightning.pytorch" or for "pytorch_lightning". It is the first's where that is installed."""
        if package not in PACKAGES:
            raise SettingError(f"There is no package {package!r}. Install it, or choose from {', '.join(PACKAGES)}.")
        return joined(_AlphaFoldModule, package, "LightningModule")

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.model(batch)

    def _score(self, batch: Batch, prefix: str, **settings: Any) -> Tensor:
        total, terms = self.loss(self(batch), batch)
        figures = {prefix + name: x.detach() for name, x in {"loss": total, **terms}.items()}
        self.log_dict(figures, batch_size=1, sync_dist=True, **settings)
        return total

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return weighted(self._score(batch, ""), batch)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "val_")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "test_")

    def train_dataloader(self) -> "_Examples":
        from foldspeed.data import read_training_set

        if self.data is None:
            raise SettingError("AlphaFoldModule has nothing to learn from. Give it `data`, or give `fit` a loader.")
        if any(hasattr(x, "get_accumulate_grad_batches") for x in getattr(self.trainer, "callbacks", ())):
            raise SettingError(
                "With `data`, the batch size cannot follow a GradientAccumulationScheduler. Give `fit` a loader."
            )
        dataset = read_training_set(self.data, multimer=self.model.config.multimer)
        raise_problems(dataset.problems)
        for note in dataset.notes:
            self.print(note)
        return _Examples(self, dataset.examples)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """With `max_steps`, Lightning would add one batch to an epoch that had ended, and take a step on it alone."""
        place = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
        if self.data and place.get("is_last_batch") and place["current"]["completed"] == place["current"]["ready"]:
            place.update(current=dict.fromkeys(place["current"], 0), is_last_batch=False)

    def configure_optimizers(self) -> Any:
        recipe = self.model.config.train
        optimizer = HybridAdam(
            self.parameters(),
            recipe.learning_rate,
            (0.9, recipe.adam_beta2),
            recipe.adam_eps,
            max_grad_norm=recipe.clip_norm if self.trainer.gradient_clip_val is None else math.inf,
        )
        # As part of the optimizer's state, the average is sharded, offloaded and saved with it.
        for x in self.parameters():
            optimizer.state[x]["average"] = x.detach().to(optimizer.home(x), torch.float32, copy=True)
        optimizer.register_step_post_hook(partial(_follow, 1 - recipe.average_decay))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_share_of_the_rate, recipe))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def save_weights(self, path: AnyPath) -> None:
        """Write the moving average of the weights for `foldspeed predict`. Every rank calls it, in or after `fit`."""
        if not (self._trainer and self.trainer.optimizers):
            raise SettingError("The average is kept by `fit` in this process. For the live weights, use `model.save`.")
        states: Any = self.trainer.strategy.optimizer_state(self.trainer.optimizers[0])["state"]
        if self.trainer.is_global_zero:
            average = {name: states[i]["average"] for i, (name, _) in enumerate(self.model.named_parameters())}
            save_weights(Path(path), self.model.config, average)
        self.trainer.strategy.barrier()


def _share_of_the_rate(recipe: TrainConfig, steps_done: int) -> float:
    return learning_rate(recipe, steps_done + 1) / recipe.learning_rate


def _follow(share: float, optimizer: Any, *_: object) -> None:
    for x, state in () if optimizer.has_skipped else optimizer.state.items():
        average = local(state["average"])
        average.lerp_(local(state.get("master", x)).to(average), share)


class _Examples:
    """This rank's examples, from the Trainer's step on. An epoch has the steps that take each example once."""

    def __init__(self, module: _AlphaFoldModule, examples: Any) -> None:
        self.module, self.examples = module, examples
        place = module.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        self.share, self.each = (
            slice(place["rank"], None, place["num_replicas"]),
            module.trainer.accumulate_grad_batches,
        )
        self.size = self.each * place["num_replicas"]
        self.steps = -(-len(examples) // self.size)

    def __len__(self) -> int:
        return self.steps * self.each

    def __iter__(self) -> Iterator[Batch]:
        module, first = self.module, self.module.trainer.global_step
        order, steps = Order(self.examples, module.seed), range(first, first + self.steps)
        workers = usual_workers(module.device, len(self), module.trainer.num_devices)
        yield from feed(order, module.model.config, steps, self.size, module.device, self.share, workers)


AlphaFoldModule = _AlphaFoldModule.for_package(next(iter(PACKAGES)))
