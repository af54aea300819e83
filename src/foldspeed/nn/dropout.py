"""Dropout that is a function of a seed: the same on recomputation, on every rank and on every kind of device."""

import math

import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit integers that looks random. The constants are hash-prospector's (public domain)."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW_32_BITS
    x = (x ^ (x >> 15)) * 0x735A2D97 & _LOW_32_BITS
    return x ^ (x >> 15)


def _hashes(seed: Tensor, count: int) -> Tensor:
    # Mixing before the seed goes in keeps two seeds' streams from being shifts of each other.
    return _mix(_mix(torch.arange(1, count + 1, device=seed.device)) ^ (seed & _LOW_32_BITS))


def new_seed(device: torch.device) -> Tensor:
    """From torch's generator."""
    return torch.randint(_LOW_32_BITS, (), device=device)


def seeds(seed: Tensor | None, count: int, training: bool, device: torch.device) -> list[Tensor | None]:
    """Independent seeds, which come from torch's generator if `seed` is None. Out of training all are None."""
    if not training:
        return [None] * count
    return list(_hashes(new_seed(device) if seed is None else seed, count).unbind())


def dropout_scale(seed: Tensor | None, rate: float, *shape: int) -> Tensor | None:
    """0 with probability `rate`, otherwise 1 / (1 - rate). It is None where nothing is dropped."""
    if seed is None or rate == 0:
        return None
    kept = _hashes(seed, math.prod(shape)) >= round(rate * 2**32)
    return kept.view(shape).float() / (1 - rate)
