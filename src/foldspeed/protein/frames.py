"""Rigid frames and quaternions (w, x, y, z). Leading axes broadcast as they do in arithmetic."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foldspeed.protein.constants import made_once
from foldspeed.protein.precision import full_precision


class Frames(NamedTuple):
    """The maps x -> rotation @ x + translation, from local coordinates to global ones."""

    rotation: Tensor  # [..., 3, 3]; the columns are the local axes
    translation: Tensor  # [..., 3]

    @classmethod
    def from_flat(cls, flat: Tensor) -> "Frames":
        """flat [..., 12]: the rotation row by row, then the translation."""
        return cls(flat[..., :9].unflatten(-1, (3, 3)), flat[..., 9:])

    @classmethod
    def from_quaternion(cls, quaternion: Tensor, translation: Tensor) -> "Frames":
        """quaternion [..., 4] is taken as it is: one that is not of unit length also scales, by its squared length."""
        to_rotation = _algebra(quaternion.device, quaternion.dtype).rotation
        return cls(_bilinear(quaternion, quaternion, to_rotation).unflatten(-1, (3, 3)), translation)

    @classmethod
    def from_points(cls, on_negative_x: Tensor, origin: Tensor, in_xy_plane: Tensor) -> "Frames":
        """Gram-Schmidt on three points [..., 3], the last of which gets a positive y (Algorithm 21).

        Points that coincide, as missing atoms do, give axes of length 0 rather than NaN.
        """
        x = normalize(origin - on_negative_x)
        y = in_xy_plane - origin
        y = normalize(y - x * (x * y).sum(-1, keepdim=True))
        x = x.expand_as(y)
        return cls(torch.stack([x, y, torch.linalg.cross(x, y)], dim=-1), origin)

    def flat(self) -> Tensor:
        """The inverse of `from_flat`."""
        return torch.cat([self.rotation.flatten(-2), self.translation], dim=-1)

    def unsqueeze(self, dim: int) -> "Frames":
        """Insert an axis among the leading ones: after `unsqueeze(-1)`, each frame applies to many points."""
        if dim >= 0:
            return Frames(self.rotation.unsqueeze(dim), self.translation.unsqueeze(dim))
        return Frames(self.rotation.unsqueeze(dim - 2), self.translation.unsqueeze(dim - 1))

    def apply(self, points: Tensor) -> Tensor:
        """Local points [..., 3] -> global ones."""
        # Unlike matmul, einsum does not copy a rotation for each point that it is broadcast to.
        with full_precision(points):
            return torch.einsum("...j,...ij->...i", points, self.rotation) + self.translation

    def apply_inverse(self, points: Tensor) -> Tensor:
        """Global points [..., 3] -> local ones."""
        with full_precision(points):
            return torch.einsum("...i,...ij->...j", points - self.translation, self.rotation)


def normalize(vectors: Tensor) -> Tensor:
    """Scale the last axis to unit length. AlphaFold's epsilon leaves a zero vector at zero, with a finite gradient."""
    return vectors * ((vectors * vectors).sum(-1, keepdim=True) + 1e-8).rsqrt()


def quaternion_product(a: Tensor, b: Tensor) -> Tensor:
    """The Hamilton product [..., 4]: the rotation b, then a."""
    return _bilinear(a, b, _algebra(a.device, a.dtype).product)


def rotation_to_quaternion(rotation: Tensor) -> Tensor:
    """rotation [..., 3, 3] -> a unit quaternion [..., 4] of either sign. A zero matrix gives the identity."""
    algebra = _algebra(rotation.device, rotation.dtype)
    # This is 4 q qᵀ, so each row is a multiple of q. The one with the largest diagonal suffers least from rounding.
    with full_precision(rotation):
        outer = (rotation.flatten(-2) @ algebra.rotation.T).unflatten(-1, (4, 4)) + algebra.identity
    best = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)
    row = outer.gather(-2, best[..., None, None].expand(*best.shape, 1, 4)).squeeze(-2)
    return row / torch.linalg.vector_norm(row, dim=-1, keepdim=True)


def _bilinear(a: Tensor, b: Tensor, coefficients: Tensor) -> Tensor:
    # One matrix product in place of dozens of operations on single components, each with its overhead.
    with full_precision(a):
        return (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2) @ coefficients


class _Algebra(NamedTuple):
    product: Tensor  # [16, 4]: what a_i b_j adds to the product
    rotation: Tensor  # [16, 9]: what q_i q_j adds to the rotation matrix
    identity: Tensor  # [4, 4]


@made_once
def _algebra(device: torch.device | str, dtype: torch.dtype) -> _Algebra:
    one, i, j, k = identity = np.eye(4)
    product = np.array([[one, i, j, k], [i, -one, k, -j], [j, -k, -one, i], [k, j, -i, -one]])
    # Column v of the matrix is q v q*, for v in i, j, k.
    rotation = np.einsum("avm,mbr,b->abrv", product, product, [1, -1, -1, -1])[..., 1:, 1:]
    rotation = (rotation + rotation.swapaxes(0, 1)) / 2
    arrays = product.reshape(16, 4), rotation.reshape(16, 9), identity
    return _Algebra(*(torch.tensor(array, device=device, dtype=dtype) for array in arrays))
