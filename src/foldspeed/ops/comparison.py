"""How far results are from the truth, tensor by tensor, and how far they may be."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Results = Mapping[str, Tensor]

FLOAT32_LIMIT = 1e-5  # Of one op, on inputs that are kept off ReLU's kink.
STOCK_FACTOR = 1.25  # In 16 bits, over the error of stock PyTorch in the same precision.


def _size(x: Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def relative_errors(found: Results, truth: Results) -> dict[str, float]:
    """The error of each tensor, as a share of its norm.

    A tensor that is zero in exact arithmetic (softmax ignores a constant) has no norm to go by. It takes that of a
    tensor as large as itself whose elements are as large as those of the largest.
    """
    if (shapes := {name: x.shape for name, x in found.items()}) != {name: x.shape for name, x in truth.items()}:
        raise ValueError(f"The results are not those expected: {shapes}.")
    sizes = {name: _size(x) for name, x in truth.items()}
    largest = max(sizes.values()) or 1.0
    return {
        name: _size(found[name].to(x.device).double() - x) / (sizes[name] if sizes[name] > 1e-12 * largest else largest)
        for name, x in truth.items()
    }


def misses(errors: Mapping[str, float], limits: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """The error and the limit of each tensor that is over, or is not a number."""
    return {name: (error, limits[name]) for name, error in errors.items() if not error <= limits[name]}


def beside_stock(
    ours: Callable[[int], Results], stock: Callable[[int], Results], truth: Callable[[int], Results], draws: int = 32
) -> tuple[dict[str, float], dict[str, float]]:
    """Errors in 16 bits, and their limits. The three functions give the results for a seed.

    In a vector of a few elements the ratio of two rounding errors is mostly chance. So a miss on the first draw is
    settled on more of them, pooled.
    """
    sides = [functools.cache(results) for results in (ours, stock, truth)]
    for count in (1, 4, draws):
        *pooled, exact = (
            {name: torch.stack([x[name] for x in each]) for name in each[0]}
            for each in ([results(seed) for seed in range(count)] for results in sides)
        )
        errors, stock_errors = (relative_errors(found, exact) for found in pooled)
        # Where stock PyTorch has rounded nothing to 16 bits, float32's limit is the one that holds.
        limits = {name: max(STOCK_FACTOR * error, FLOAT32_LIMIT) for name, error in stock_errors.items()}
        if not misses(errors, limits):
            break
    return errors, limits
