"""In place of `deepspeed.ops.deepspeed4science`."""

from collections.abc import Sequence

from torch import Tensor

from foldspeed.ops import attention


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """softmax(Q K / sqrt(dim) + biases) V, where Q, K, V and the result are [B, rows, n, heads, dim].

    `biases` has up to two, each of which may be None and may take a gradient: the mask, [B, rows, 1, 1, n], and the
    pair's, [B, 1, heads, n, n].
    """
    if len(biases) > 2:
        raise ValueError(f"Expected at most two biases, the mask's and the pair's, but got {len(biases)}.")
    mask, pair = (*biases, None, None)[:2]
    if mask is not None and mask.shape[-3:-1] != (1, 1):
        if pair is not None:
            raise ValueError(f"The first bias is the mask, [B, rows, 1, 1, n], but has shape {list(mask.shape)}.")
        mask, pair = None, mask
    if mask is not None and not mask.is_floating_point():
        raise ValueError(
            f"The first bias is {mask.dtype}. It is added to the scores, so give 0 and a large negative float."
        )
    return attention(Q, K, V, pair, None if mask is None else mask[..., 0, 0, :])
