"""One op or one block, on one backend, at one size and in one precision, forward and backward."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from foldspeed.errors import is_out_of_memory
from foldspeed.inject import accelerate
from foldspeed.nn import EvoformerBlock
from foldspeed.nn.base import randomise
from foldspeed.ops import autocast, dtype_for
from foldspeed.ops.cases import Case, Shape
from foldspeed.ops.comparison import FLOAT32_LIMIT, Results, beside_stock, relative_errors
from foldspeed.ops.triton.trust import summary

BLOCK = "block"
_BLOCK_LIMIT = 5e-3  # In float32. One ReLU whose input rounds across zero can cost 2e-3, in stock PyTorch too.

_Run = Callable[[str, torch.dtype, torch.device, int], Results]


class Check(NamedTuple):
    backend: str
    device: torch.device
    precision: str
    op: str  # Or BLOCK.
    size: str
    shape: Shape


class Outcome(NamedTuple):
    """Of the tensor that is nearest to its limit, or furthest over it."""

    check: Check
    tensor: str = ""
    error: float = 0.0
    limit: float = 0.0
    failure: str = ""  # Why it did not run.
    skipped: bool = False  # For lack of memory, which says nothing of the backend.

    @property
    def missed(self) -> bool:
        return not self.skipped and (bool(self.failure) or not self.error <= self.limit)


def examine(check: Check) -> Outcome:
    try:
        errors, limits = _errors(check)
    except Exception as error:
        return Outcome(check, failure=summary(error), skipped=is_out_of_memory(error))
    worst = max(errors, key=lambda name: (not errors[name] <= limits[name], errors[name] / limits[name]))
    return Outcome(check, worst, errors[worst], limits[worst])


def _errors(check: Check) -> tuple[dict[str, float], dict[str, float]]:
    dtype, device = dtype_for(check.precision), check.device
    run: _Run = functools.partial(_block, check.shape) if check.op == BLOCK else functools.partial(_op, check)
    ours, stock = (functools.partial(run, backend, dtype, device) for backend in (check.backend, "reference"))
    # Apple's GPUs have no float64.
    truth = functools.partial(run, "reference", torch.float64, torch.device("cpu") if device.type == "mps" else device)
    if dtype != torch.float32:
        return beside_stock(ours, stock, truth)
    errors = relative_errors(ours(0), truth(0))
    return errors, dict.fromkeys(errors, _BLOCK_LIMIT if check.op == BLOCK else FLOAT32_LIMIT)


def _op(check: Check, backend: str, dtype: torch.dtype, device: torch.device, seed: int) -> Results:
    """Prediction has kernels of its own, and works in place, so its result is checked too."""

    def both(seed: int) -> Results:
        case = functools.partial(Case, check.op, check.shape, seed, device)
        predicted = case().run(backend, dtype, gradients=False, inplace=True)["out"]
        return case().run(backend, dtype) | {"out, in prediction": predicted}

    # A model's calls are nearly all replays, which begin with the third.
    for _ in range(2 if (backend, device.type, seed) == ("triton", "cuda", 0) else 0):
        both(1)
    return both(seed)


def _block(shape: Shape, backend: str, dtype: torch.dtype, device: torch.device, seed: int) -> Results:
    """With dropout and masks."""
    generator = torch.Generator().manual_seed(seed)
    with torch.random.fork_rng(devices=[]):
        block = accelerate(randomise(EvoformerBlock(), seed), backend)
    block.to(device, torch.promote_types(dtype, torch.float32))
    sizes = (shape.rows, shape.n, 256), (shape.n, shape.n, 128)

    def random() -> list[torch.Tensor]:
        return [torch.randn(size, generator=generator).bfloat16().to(device, dtype) for size in sizes]

    inputs = [x.requires_grad_() for x in random()]
    masks = [(torch.rand(size[:2], generator=generator) > 0.2).float().to(device) for size in sizes]
    with autocast(dtype, device):
        msa, pair = block(*inputs, *masks, torch.tensor(seed, device=device))
    torch.autograd.backward([msa, pair], random())
    leaves = dict(zip(("msa", "pair"), inputs, strict=True)) | dict(block.named_parameters())
    gradients = {name: x.grad for name, x in leaves.items() if x.grad is not None}
    return {"out, msa": msa.detach(), "out, pair": pair.detach()} | gradients
