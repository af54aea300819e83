"""Tensors as the kernels take them."""

from typing import NamedTuple, overload

from torch import Tensor

PLANE_STEP = 16  # The rows and columns of our own planes are padded with zeros to a multiple of this.


class Tokens(NamedTuple):
    """[rows, n, channels], with its strides."""

    data: Tensor
    row: int
    column: int
    channel: int


class Planes(NamedTuple):
    """The same, stored as [channels, rows, length]. The length includes any padding."""

    data: Tensor
    row: int
    column: int
    channel: int
    length: int


class Unbiased(NamedTuple):
    weight: Tensor


@overload
def tokens(x: Tensor) -> Tokens: ...
@overload
def tokens(x: Tensor | None) -> Tokens | None: ...
def tokens(x: Tensor | None) -> Tokens | None:
    return None if x is None else Tokens(x, *x.stride())


def planes(x: Tensor) -> Planes:
    return Planes(x, x.stride(1), x.stride(2), x.stride(0), x.shape[2])


def per_token(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    """[rows, n] as three arguments. In a tuple, a stride that varies with n would have Triton compile anew."""
    return (None, 0, 0) if x is None else (x, x.stride(0), x.stride(1))


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, step: int = PLANE_STEP) -> int:
    return cdiv(size, step) * step


def block_for(size: int) -> int:
    """The least side of a tile that holds so many, and that a matrix product takes."""
    return max(16, 1 << (size - 1).bit_length())
