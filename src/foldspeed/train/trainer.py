"""One step of AlphaFold's recipe (Supplementary Methods 1.11), and the state that carries over to the next."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from foldspeed.config import TrainConfig
from foldspeed.features import Batch
from foldspeed.model import AlphaFold, AlphaFoldLoss
from foldspeed.ops import autocast

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of a step, counted from 1. It does not depend on how many are planned, so a run can be extended."""
    warm = min(1.0, step / max(1, config.warmup_steps))
    decayed = min(1.0, max(0, step - config.decay_start) / max(1, config.decay_steps))
    return config.learning_rate * warm * (1 - decayed * (1 - config.decay_to))


class Trainer:
    """A model, its optimizer, and the moving average of its weights, which starts from those that it has now."""

    def __init__(self, model: AlphaFold, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.dtype, self.recipe = model.train(), dtype, model.config.train
        self.loss, self.parameters = AlphaFoldLoss(model.config), dict(model.named_parameters())
        self.average = {name: x.detach().clone() for name, x in self.parameters.items()}
        betas = (0.9, self.recipe.adam_beta2)
        self.optimizer = torch.optim.Adam(self.parameters.values(), betas=betas, eps=self.recipe.adam_eps, fused=True)
        # Adam would make these at its first update. A checkpoint needs them before, and after a skipped step.
        for x in self.parameters.values():
            self.optimizer.state[x].update(
                zip(_MOMENTS, (x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(x)), strict=True)
            )
        self.steps = 0

    def step(self, batches: Iterable[Batch], size: int) -> dict[str, float]:
        """Learn from `size` examples, and return their mean loss and terms, `grad_norm` and `learning_rate`.

        If `loss` or `grad_norm` is not finite, the step counts but nothing has changed. The batches are on the
        model's device. The host waits for that only once, when the update has been queued, to read these figures.
        """
        shares = []
        self.optimizer.zero_grad()
        for batch in batches:
            with autocast(self.dtype, self.model.device):
                total, terms = self.loss(self.model(batch), batch)
            # Longer chains count for more (Supplementary Methods 1.9).
            (total * batch["seq_mask"].sum().sqrt() / size).backward()
            shares.append(torch.stack([total.detach(), *terms.values()]) / size)

        self.steps += 1
        rate, parameters = learning_rate(self.recipe, self.steps), list(self.parameters.values())
        is_apple = self.model.device.type == "mps"
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.recipe.clip_norm, foreach=not is_apple)
        means = torch.stack(shares).sum(0)
        is_finite = means[0].isfinite() & norm.isfinite()
        self.optimizer.param_groups[0]["lr"] = rate
        if not is_apple:  # Elsewhere fused Adam leaves out its update by this flag, as it does for a gradient scaler.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        if not is_apple or is_finite:
            self.optimizer.step()

        figures = dict(zip(("loss", *terms, "grad_norm"), torch.cat([means, norm[None]]).tolist(), strict=True))
        if math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"]):
            get_ema_multi_avg_fn(self.recipe.average_decay)(list(self.average.values()), parameters, None)
        return figures | {"learning_rate": rate}

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs. They are the live ones, not copies."""
        return {
            f"{kind}/{name}": tensor
            for name, x in self.parameters.items()
            for kind, tensor in (
                {"weights": x.detach(), "average": self.average[name]} | self.optimizer.state[x]
            ).items()
        }

    def restore(self, state: Mapping[str, Tensor], steps: int) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.steps = steps
