"""Training a part of a model: freezing by pattern, and low-rank adapters (LoRA; Hu et al. 2021)."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from foldspeed.errors import SettingError
from foldspeed.protein.precision import full_precision

_INSIDE = ".parametrizations.weight."


def matching(names: Iterable[str], patterns: Sequence[str], what: str = "parameter") -> set[str]:
    """The names that fit a pattern such as "evoformer.blocks.[0-3]" or "*.norm", or lie within a module that does."""
    names, found = list(names), set[str]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (own := {x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")}):
            tops = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise SettingError(
                f"No {what} has a name like {pattern!r}. Names start with {tops}; * stands for any text."
            )
        found |= own
    return found


def freeze(model: nn.Module, patterns: Sequence[str], frozen: bool = True) -> None:
    """Stop the parameters that `matching` finds from taking gradients, or with `frozen=False` let them."""
    named = {name.replace(f"{_INSIDE}original", ".weight"): x for name, x in model.named_parameters()}
    for name in matching((x for x in named if _INSIDE not in x), patterns):  # Adapters always learn.
        named[name].requires_grad_(not frozen)


class LowRank(nn.Module):
    """weight -> weight + scale × up @ down. Layers read the sum, so they keep their fused kernels."""

    def __init__(self, weight: Tensor, rank: int, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        down = (2 * torch.rand(rank, inputs, generator=generator, device="cpu") - 1) * inputs**-0.5
        self.down, self.up = nn.Parameter(down.to(weight)), nn.Parameter(weight.new_zeros(outputs, rank))
        self.scale = scale

    def forward(self, weight: Tensor) -> Tensor:
        with full_precision(weight):  # In bfloat16 a small change would be rounded away.
            return torch.addmm(weight, self.up, self.down, alpha=self.scale)


def add_lora(model: nn.Module, patterns: Sequence[str], rank: int = 8, scale: float = 2.0, seed: int = 0) -> None:
    """Freeze the model, and give an adapter to each linear layer that `matching` finds. At first no result changes."""
    if rank < 1:
        raise SettingError(f"The rank of an adapter cannot be {rank}. Give a whole number from 1.")
    if any(isinstance(x, LowRank) for x in model.modules()):
        raise SettingError("This model has adapters already. Save it, which merges them, and load it again.")
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    chosen, generator = matching(layers, patterns, "linear layer"), torch.Generator().manual_seed(seed)
    model.requires_grad_(False)
    for layer in (x for name, x in layers.items() if name in chosen):
        parametrize.register_parametrization(layer, "weight", LowRank(layer.weight, rank, scale, generator))


@torch.no_grad()
def merged_state(model: nn.Module, state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The model's state, or another under the same names, as that of a model without adapters."""
    state = dict(model.state_dict() if state is None else state)
    for name, adapter in model.named_modules():
        if isinstance(adapter, LowRank):
            layer = name.partition(_INSIDE)[0]
            weight, up, down = (state.pop(f"{layer}{_INSIDE}{part}") for part in ("original", "0.up", "0.down"))
            with full_precision(weight):
                change = up @ down * adapter.scale
            state[f"{layer}.weight"] = torch.where(change == 0, weight, weight + change)  # Even -0.0 stays.
    return state
