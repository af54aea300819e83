"""Outer product mean. torch multiplies a band of residues by all, and a kernel projects that product as it lies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from foldspeed.ops.operator import Launch
from foldspeed.ops.triton.steps import Epilogue, Steps, band_of, bands, layers_of
from foldspeed.ops.triton.views import Tokens, padded


def outer_product_mean(steps: Steps, run: Launch) -> None:
    a, b, divisor, *weights = run.inputs
    (output,) = layers_of(weights)
    assert a.value is not None and b.value is not None
    (height, p, sequences), (n, q, _), layer = a.value.shape, b.value.shape, steps.packed(output)

    def matrix(x: Tensor) -> Tensor:
        """With rows that 8 divides, on which torch's product is fastest."""
        x = x.to(steps.dtype)
        return (F.pad(x, (0, padded(sequences, 8) - sequences)) if sequences % 8 else x).flatten(0, 1)

    def by_pair(product: Tensor) -> Tokens:
        return Tokens(product, p * n * q, q, n * q)

    right = matrix(b.value)
    d_right = None if b.grad is None else torch.zeros(right.shape, dtype=torch.float32, device=right.device)
    # A quarter of the workspace is plenty for two plain products.
    for rows in bands(height, 4 * n * p * q * (1 + run.backward) * steps.dtype.itemsize):
        left, end, counts = matrix(band_of(a.value, rows)), Epilogue.of(run, rows), band_of(divisor.value, rows)
        product = left @ right.T
        if not run.backward:
            steps.finish(end, by_pair(product), layer, divisor=counts, run=q)
            continue
        d_product = torch.empty_like(product)
        steps.finish_backward(by_pair(d_product), end, by_pair(product), output, layer, divisor=counts, run=q)
        if a.grad is not None:
            a.grad[rows] = (d_product @ right).unflatten(0, (-1, p))[..., :sequences]
        if d_right is not None:
            d_right += d_product.T @ left
    if b.grad is not None and d_right is not None:
        b.grad.copy_(d_right.unflatten(0, (n, q))[..., :sequences])
