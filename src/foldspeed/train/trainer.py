"""One step of AlphaFold's recipe (Supplementary Methods 1.11), and the state that carries over to the next."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from foldspeed.config import TrainConfig
from foldspeed.errors import SettingError
from foldspeed.features import Batch
from foldspeed.model import AlphaFold, AlphaFoldLoss
from foldspeed.nn import merged_state
from foldspeed.ops import autocast
from foldspeed.optim import LossScaler
from foldspeed.parallel import Parallel
from foldspeed.parallel.parts import clip_gradients, is_sharded, local
from foldspeed.parallel.store import Piece
from foldspeed.parallel.wrapper import unwrapped

_INITIAL_SCALE = 2.0**10  # A long chain's loss is multiplied by 20 already, and a skipped step is dear.
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of a step, counted from 1. It does not depend on how many are planned, so a run can be extended."""
    warm = min(1.0, step / max(1, config.warmup_steps))
    decayed = min(1.0, max(0, step - config.decay_start) / max(1, config.decay_steps))
    decayed = {"linear": decayed, "cosine": (1 - math.cos(math.pi * decayed)) / 2, "constant": 0}[config.schedule]
    return config.learning_rate * warm * (1 - decayed * (1 - config.decay_to))


def scaler_for(scaling: Mapping[str, Any] | None) -> LossScaler:
    try:
        return LossScaler(**{"initial_scale": _INITIAL_SCALE, **(scaling or {})})
    except TypeError as error:
        raise SettingError(f"loss_scaling cannot be {scaling}. Give numbers for LossScaler's arguments.") from error


def weighted(loss: Tensor, batch: Batch) -> Tensor:
    """Longer chains count for more (Supplementary Methods 1.9)."""
    return loss * batch["seq_mask"].sum().sqrt()


class Trainer:
    """A model, its optimizer, and the moving average of its weights, which starts from those that it has now.

    Given a parallel model, every rank calls each method, and holds Adam's state and the average for its own shards.
    Frozen parameters have neither. In float16 the loss is scaled, and `scaling` has `LossScaler`'s arguments.
    """

    def __init__(
        self, model: AlphaFold | Parallel, dtype: torch.dtype = torch.float32, scaling: Mapping[str, Any] | None = None
    ) -> None:
        self.scaler = scaler_for(scaling) if dtype == torch.float16 else None
        self.parallel = model if isinstance(model, Parallel) else None
        self.model, self.dtype = cast(AlphaFold, unwrapped(model.train())), dtype
        self.loss, self.recipe = AlphaFoldLoss(self.model.config), self.model.config.train
        self._named = dict(self.model.named_parameters())
        # Adam is given bare shards. On ZeRO's own tensors, Python would take longer than the arithmetic.
        self.parameters = {name: local(x) if is_sharded(x) else x for name, x in self._named.items()}
        self.trained = {name: x for name, x in self.parameters.items() if self._named[name].requires_grad}
        self.average = {name: x.detach().clone() for name, x in self.trained.items()}
        betas = (0.9, self.recipe.adam_beta2)
        self.optimizer = torch.optim.Adam(self.trained.values(), betas=betas, eps=self.recipe.adam_eps, fused=True)
        # Adam would make these at its first update. A checkpoint needs them before, and after a skipped step.
        for x in self.trained.values():
            self.optimizer.state[x].update(
                zip(_MOMENTS, (x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(x)), strict=True)
            )
        self.steps = 0
        self.terms: list[dict[str, float]] = []  # The loss and its terms, for each example of the last step.

    @property
    def place(self) -> tuple[int, int]:
        """This rank's among those that take examples of their own, and their number."""
        return (self.parallel.data_rank, self.parallel.data_size) if self.parallel else (0, 1)

    def step(self, batches: Iterable[Batch], size: int) -> dict[str, float]:
        """Learn from `size` examples, and return their mean loss and terms, `grad_norm` and `learning_rate`.

        If `loss` or `grad_norm` is not finite, the step counts but nothing has changed. The batches are this data
        rank's share, on the model's device. The host waits for that only once, when the update has been queued, to
        read these figures. In float16 there is also the `loss_scale` that the step had.
        """
        scale = self.scaler.get_scale() if self.scaler else 1
        names, table = self._differentiate(batches, size, scale)
        means = table.mean(0)
        self.steps += 1
        rate, parameters = learning_rate(self.recipe, self.steps), list(self.trained.values())
        norm = clip_gradients(self._named.values(), self.recipe.clip_norm, scale=scale)
        if self.parallel:  # All ranks skip together, whichever saw the overflow.
            torch.distributed.all_reduce(norm.div_(self.parallel.world.size))
        for name, own in self.trained.items():
            if own is not (x := self._named[name]):
                own.grad = None if x.grad is None else local(x.grad)
        is_finite, is_apple = means[0].isfinite() & norm.isfinite(), self.model.device.type == "mps"
        self.optimizer.param_groups[0]["lr"] = rate
        if not is_apple:  # Elsewhere fused Adam leaves out its update by this flag, as it does for a gradient scaler.
            self.optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        if not is_apple or is_finite:
            self.optimizer.step()

        read = torch.cat([means, norm[None], table.flatten()]).tolist()
        figures, rest = dict(zip((*names, "grad_norm"), read, strict=False)), read[len(names) + 1 :]
        self.terms = [dict(zip(names, rest[start:], strict=False)) for start in range(0, len(rest), len(names))]
        if math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"]):
            get_ema_multi_avg_fn(self.recipe.average_decay)(list(self.average.values()), parameters, None)
        if self.scaler and math.isfinite(figures["loss"]):  # No scale can mend the forward pass.
            self.scaler.update(overflowed=not math.isfinite(figures["grad_norm"]))
        return figures | {"learning_rate": rate} | ({"loss_scale": scale} if self.scaler else {})

    def _differentiate(self, batches: Iterable[Batch], size: int, scale: float) -> tuple[tuple[str, ...], Tensor]:
        """-> the names of the loss and its terms, and their values [size, names] for all ranks' examples."""
        rows, parallel, (own, groups) = [], self.parallel, self.place
        size //= groups
        self.optimizer.zero_grad()
        self.model.zero_grad()
        for done, batch in enumerate(batches, 1):
            with parallel.no_sync() if parallel and done < size else nullcontext():
                with autocast(self.dtype, self.model.device):
                    total, terms = self.loss((parallel or self.model)(batch), batch)
                (weighted(total, batch) * scale / size).backward()
            rows.append(torch.stack([total.detach(), *terms.values()]))
        table = total.new_zeros(size * groups, len(rows[0]))
        table[own::groups] = torch.stack(rows)
        if parallel:
            torch.distributed.all_reduce(table.mul_(groups / parallel.world.size))
        return ("loss", *terms), table

    @contextmanager
    def averaged(self) -> Iterator[AlphaFold | Parallel]:
        """The model in eval mode, with no gradients, and with the average in the place of its weights."""

        def swap() -> None:
            unwrapped(model)
            for name, x in self.trained.items():
                live = x.detach().clone()
                x.detach().copy_(self.average[name])
                self.average[name].copy_(live)

        model = self.parallel or self.model
        swap()
        try:
            with torch.no_grad():
                yield model.eval()
        finally:
            swap()
            model.train()

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs. They are the live ones, not copies."""
        found: dict[str, Tensor] = {}
        for name, x in self.parameters.items():
            more = {"average": self.average[name], **self.optimizer.state[x]} if name in self.trained else {}
            found |= {f"{kind}/{name}": tensor for kind, tensor in {"weights": x.detach(), **more}.items()}
        return found

    def pieces(self) -> dict[str, Piece]:
        """`state`, with the place of each in the whole tensor."""
        if not self.parallel:
            return {key: Piece.whole(x) for key, x in self.state().items()}
        places = {name: self.parallel.piece(name, x) for name, x in self._named.items()}
        return {
            key: places[key.partition("/")[2]]._replace(tensor=x) if x.ndim else Piece.whole(x)
            for key, x in self.state().items()
        }

    def whole_average(self) -> dict[str, Tensor]:
        """As the state of a model without adapters, on rank 0. The others get nothing."""
        state = {name: self.average.get(name, x.detach()) for name, x in self.parameters.items()}
        if parallel := self.parallel:
            lengths = {name: len(x) for name, x in self._named.items() if is_sharded(x)}
            found = ((name, parallel.whole(name, x, lengths.get(name))) for name, x in state.items())
            state = {name: x for name, x in found if parallel.world.rank == 0}
        return state and merged_state(self.model, state)
