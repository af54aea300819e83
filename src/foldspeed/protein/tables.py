"""The ideal geometry of each residue type, as tensors to be indexed by `aatype`.

The numbers are from AlphaFold (DeepMind, Apache-2.0), whose bond lengths and angles are those of Engh & Huber.
`geometry.json` has a line for each residue type:

    atoms     name -> rigid group, then x, y, z in that group's frame (Å)
    chi_path  the atoms along the side chain; each run of four defines a chi angle
    swaps     atoms whose names can be exchanged without changing the molecule
    bonds     "A-B" -> length and standard deviation (Å)
    angles    "A-B-C" -> angle and standard deviation (degrees)

The eight rigid groups are the backbone, then those turned by the seven torsions: omega, phi, psi and chi 1 to 4.
"""

import json
import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foldspeed.protein.constants import made_once
from foldspeed.protein.residues import ATOM_INDEX, ATOMS, RESIDUE_ATOMS

# The peptide bond, in Å. The bond into a proline is longer.
C_N_LENGTH = 1.329
C_N_DEVIATION = 0.014
C_N_LENGTH_PROLINE = 1.341
C_N_DEVIATION_PROLINE = 0.016
COS_CA_C_N = -0.4473
COS_C_N_CA = -0.5203
COS_C_N_CA_DEVIATION = 0.0353

# What the violation loss lets pass.
OVERLAP_TOLERANCE = 1.5  # Å
DEVIATIONS_TOLERATED = 12.0

_RADII = {"C": 1.7, "N": 1.55, "O": 1.52, "S": 1.8}
_NO_BOUND = 1e10

# Omega and phi start in the residue before, whose N, CA and C are numbered after the residue's own 37 atoms.
_TORSION_ATOM_INDEX = ATOM_INDEX | {f"-{name}": len(ATOMS) + i for i, name in enumerate(ATOMS[:3])}
_BACKBONE_TORSIONS = [["-CA", "-C", "N", "CA"], ["-C", "N", "CA", "C"], ["N", "CA", "C", "O"]]

# A turn about x, as a 4 × 4 matrix, is _UNTURNED + sin × _TURNED[0] + cos × _TURNED[1].
_UNTURNED = np.diag([1.0, 0, 0, 1])
_TURNED = np.array([[[0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], np.diag([0, 1, 1, 0])])

Residue = dict[str, Any]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Tables:
    """Shared, so never written to. The last row is the unknown residue, which has no atoms. Indices are int64."""

    atom14_exists: Tensor  # [21, 14]
    atom37_exists: Tensor  # [21, 37]
    atom14_to_atom37: Tensor  # [21, 14] each dense slot's place among the 37; 0 if it is empty
    atom37_to_atom14: Tensor  # [21, 37] each atom's dense slot; 0 if it is absent
    atom14_swapped: Tensor  # [21, 14] the slot of the atom that could bear this one's name; mostly its own
    atom14_ambiguous: Tensor  # [21, 14] 1 where that is another slot
    atom14_radius: Tensor  # [21, 14] van der Waals; 0 in an empty slot
    atom14_lower_bound: Tensor  # [21, 14, 14] on distances within the residue; 0 on the diagonal and for empty slots
    atom14_upper_bound: Tensor  # [21, 14, 14] likewise; 1e10 for atoms more than two bonds apart
    atom14_in_groups: Tensor  # [21, 14, 8 × 4] x, y, z, 1 in the columns of the atom's group, and 0 in the others
    chi_mask: Tensor  # [21, 4]
    chi_pi_periodic: Tensor  # [21, 4] 1 where half a turn only swaps names
    torsion_atoms: Tensor  # [21, 7, 4] among the 37, followed by the N, CA and C of the residue before
    torsion_mask: Tensor  # [21, 7]
    torsion_sign: Tensor  # [21, 7] -1 for psi, which is measured to O, half a turn from the next N
    torsion_alt_sign: Tensor  # [21, 7] -1 for the pi-periodic angles
    # A turned group's frame in its parent's is the 4 × 4 matrix fixed + sin × turning[0] + cos × turning[1].
    group_fixed: Tensor  # [21, 7, 4, 4]
    group_turning: Tensor  # [21, 7, 2, 4, 4]
    group_exists: Tensor  # [21, 8] 0 for omega and phi, which carry no heavy atom
    group_atoms: Tensor  # [21, 8, 3] among the 37: the points that define the frame, as Frames.from_points takes them
    group_sign: Tensor  # [21, 8, 3] of each axis: the backbone's x points at the first of those points, not away
    group_alt_sign: Tensor  # [21, 8, 3] half a turn about x where that only swaps names


@made_once
def tables(device: torch.device | str, dtype: torch.dtype) -> Tables:
    return Tables(
        **{
            name: torch.tensor(array, device=device, dtype=torch.int64 if array.dtype.kind == "i" else dtype)
            for name, array in _arrays().items()
        }
    )


@cache
def _arrays() -> Arrays:
    residues = json.loads(files("foldspeed.protein").joinpath("geometry.json").read_text())
    # An unknown residue has no atoms to place, but it has a backbone like any other.
    residues["UNK"] = residues["ALA"] | {"bonds": {}, "angles": {}}
    parts = (_layouts, _bounds, _torsions, _ideal_groups, _measured_groups)
    rows = [
        {key: array for part in parts for key, array in part(residues[name], atoms).items()}
        for name, atoms in RESIDUE_ATOMS.items()
    ]
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _layouts(residue: Residue, atoms: tuple[str, ...]) -> Arrays:
    to_37, to_14, swapped = np.zeros(14, int), np.zeros(37, int), np.arange(14)
    for slot, atom in enumerate(atoms):
        to_37[slot], to_14[ATOM_INDEX[atom]] = ATOM_INDEX[atom], slot
    for pair in residue["swaps"].items():
        i, j = map(atoms.index, pair)
        swapped[i], swapped[j] = j, i
    return {
        "atom14_exists": np.arange(14) < len(atoms),
        "atom37_exists": np.array([atom in atoms for atom in ATOMS]),
        "atom14_to_atom37": to_37,
        "atom37_to_atom14": to_14,
        "atom14_swapped": swapped,
        "atom14_ambiguous": swapped != np.arange(14),
    }


def _bounds(residue: Residue, atoms: tuple[str, ...]) -> Arrays:
    radius = np.zeros(14)
    radius[: len(atoms)] = [_RADII[atom[0]] for atom in atoms]
    pairs = (np.outer(radius, radius) > 0) & ~np.eye(14, dtype=bool)
    lower = np.where(pairs, radius[:, None] + radius - OVERLAP_TOLERANCE, 0)
    upper = np.where(pairs, _NO_BOUND, 0)

    bonds = {frozenset(name.split("-")): value for name, value in residue["bonds"].items()}
    spans = {}
    for name, angle in residue["angles"].items():
        a, b, c = name.split("-")
        spans[frozenset((a, c))] = _third_side(*bonds[frozenset((a, b))], *bonds[frozenset((b, c))], *np.radians(angle))
    for pair, (length, deviation) in (bonds | spans).items():
        i, j = map(atoms.index, pair)
        lower[i, j] = lower[j, i] = length - DEVIATIONS_TOLERATED * deviation
        upper[i, j] = upper[j, i] = length + DEVIATIONS_TOLERATED * deviation
    return {"atom14_radius": radius, "atom14_lower_bound": lower, "atom14_upper_bound": upper}


def _third_side(a: float, a_error: float, b: float, b_error: float, angle: float, error: float) -> tuple[float, float]:
    """The distance across a bond angle, and its standard deviation if the three errors are independent."""
    sin, cos = math.sin(angle), math.cos(angle)
    side = math.hypot(a - b * cos, b * sin)
    return side, math.hypot((a - b * cos) * a_error, (b - a * cos) * b_error, a * b * sin * error) / side


def _chi_atoms(residue: Residue) -> list[list[str]]:
    path = residue["chi_path"]
    return [path[start : start + 4] for start in range(len(path) - 3)]


def _half_turn_symmetric(residue: Residue) -> np.ndarray:
    """[8]: which group holds the atoms that can swap names."""
    return np.isin(np.arange(8), [residue["atoms"][atom][0] for atom in residue["swaps"]])


def _torsions(residue: Residue, atoms: tuple[str, ...]) -> Arrays:
    torsions = _BACKBONE_TORSIONS + _chi_atoms(residue)
    index = np.zeros((7, 4), int)
    index[: len(torsions)] = [[_TORSION_ATOM_INDEX[atom] for atom in torsion] for torsion in torsions]
    mask, periodic = np.arange(7) < len(torsions), _half_turn_symmetric(residue)[1:]
    return {
        "chi_mask": mask[3:],
        "chi_pi_periodic": periodic[3:],
        "torsion_atoms": index,
        "torsion_mask": mask,
        "torsion_sign": np.array([1.0, 1, -1, 1, 1, 1, 1]),
        "torsion_alt_sign": np.where(periodic, -1.0, 1.0),
    }


def _frame(start: np.ndarray, end: np.ndarray, towards_y: np.ndarray) -> np.ndarray:
    """The 4 × 4 frame at the end of a bond, with x along the bond."""
    x = end - start
    z = np.cross(x, towards_y)
    axes = np.stack([x, np.cross(z, x), z], axis=1)
    frame = np.eye(4)
    frame[:3, :3], frame[:3, 3] = axes / np.linalg.norm(axes, axis=0), end
    return frame


def _ideal_groups(residue: Residue, atoms: tuple[str, ...]) -> Arrays:
    at = {atom: np.array(values[1:]) for atom, values in residue["atoms"].items()}
    in_groups = np.zeros((14, 8, 4))
    for slot, atom in enumerate(atoms):
        in_groups[slot, residue["atoms"][atom][0]] = [*at[atom], 1]

    origin, x_axis = np.zeros(3), np.array([1.0, 0, 0])
    at_rest = np.tile(np.eye(4), (7, 1, 1))
    at_rest[1] = _frame(at["CA"], at["N"], x_axis)
    at_rest[2] = _frame(at["CA"], at["C"], at["CA"] - at["N"])
    for chi, (first, start, end, _) in enumerate(_chi_atoms(residue)):
        # After chi 1, a bond starts at its parent's origin, and the bond before it arrives along the parent's x.
        at_rest[3 + chi] = (
            _frame(origin, at[end], -x_axis) if chi else _frame(at[start], at[end], at[first] - at[start])
        )
    return {
        "atom14_in_groups": in_groups.reshape(14, -1),
        "group_fixed": at_rest @ _UNTURNED,
        "group_turning": at_rest[:, None] @ _TURNED,
    }


def _measured_groups(residue: Residue, atoms: tuple[str, ...]) -> Arrays:
    points = {0: ["C", "CA", "N"], 3: ["CA", "C", "O"]} | {4 + i: chi[1:] for i, chi in enumerate(_chi_atoms(residue))}
    index, sign = np.zeros((8, 3), int), np.ones((8, 3))
    for group, names in points.items():
        index[group] = [ATOM_INDEX[name] for name in names]
    sign[0] = -1, 1, -1
    return {
        "group_exists": np.isin(np.arange(8), list(points)),
        "group_atoms": index,
        "group_sign": sign,
        "group_alt_sign": np.where(_half_turn_symmetric(residue)[:, None], [1.0, -1, -1], 1.0),
    }
