"""What all of our modules are built from."""

import math
from typing import Literal, TypeVar, get_args

import torch
from torch import nn

from foldspeed.ops import WHOLE, Affine, Ops, Shards

Init = Literal["lecun", "relu", "glorot", "zero", "gate"]
_Module = TypeVar("_Module", bound=nn.Module)

_TRUNCATED_DEVIATION = 0.87962566103423978  # Of a standard normal that is cut off at 2.


class Layer(nn.Module):
    """A module that calls ops or works on a shard. Setting the two attributes changes no parameter and no result."""

    ops: Ops = Ops()
    shards: Shards = WHOLE


class Linear(nn.Linear):
    """`nn.Linear` with AlphaFold's initial values (Supplementary Methods 1.11.4)."""

    def __init__(self, inputs: int, outputs: int, init: Init = "lecun", bias: bool = True) -> None:
        if init not in get_args(Init):
            raise ValueError(f"init cannot be {init!r}. Choose one of: {', '.join(get_args(Init))}.")
        self.init = init
        super().__init__(inputs, outputs, bias)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.init == "glorot":
            nn.init.xavier_uniform_(self.weight)
        elif self.init in ("zero", "gate"):
            self.weight.zero_()
        else:
            deviation = math.sqrt((2 if self.init == "relu" else 1) / self.in_features) / _TRUNCATED_DEVIATION
            # By the inverse of the distribution function, which is one pass and the same in every version of torch.
            self.weight.uniform_(-math.erf(2**0.5), math.erf(2**0.5)).erfinv_().mul_(2**0.5 * deviation)
        if self.bias is not None:
            self.bias.fill_(1 if self.init == "gate" else 0)


@torch.no_grad()
def randomise(module: _Module, seed: int = 0, step: float = 0.5) -> _Module:
    """For checks. At AlphaFold's initial values most layers give zero and take no gradient; `step` scales those."""
    generator = torch.Generator().manual_seed(seed)
    for x in module.parameters():
        noise = torch.randn(x.shape, generator=generator).to(x.device)
        x.copy_(noise * x.shape[1] ** -0.5 * (1 if x.any() else step) if x.ndim == 2 else x + 0.1 * noise)
    return module


def affines(*modules: nn.Linear | nn.LayerNorm) -> list[Affine]:
    """The parameters as they are now, so that parametrizations and sharded weights are seen."""
    return [Affine(module.weight, module.bias) for module in modules]
