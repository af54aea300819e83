"""Restrained minimisation in the Amber force field, on OpenMM (Jumper et al. 2021, Supplementary Methods 1.8.6)."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from foldspeed import extras
from foldspeed.data.writing import MoreAtoms
from foldspeed.errors import FoldspeedError, SettingError
from foldspeed.features import complex_features
from foldspeed.model.loss.violations import violations
from foldspeed.predict.settings import Settings
from foldspeed.protein.atoms import atom37_to_atom14
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX, RESIDUE_ATOMS, THREE_LETTERS, encode

_KILOJOULES, _NANOMETRES = 4.184, 0.1  # In a kilocalorie, and in an ångström.


def check_relaxing(settings: Settings) -> None:
    extras.need("relax", "Relaxing")
    _platform(settings)


def _platform(settings: Settings) -> Any:
    from openmm import Platform

    found = {x.getName(): x for x in map(Platform.getPlatform, range(Platform.getNumPlatforms()))}
    for name in ("CUDA", "HIP", "OpenCL") if settings.use_gpu_relax else ("CPU", "Reference"):
        if name in found:
            return found[name]
    raise SettingError(
        "--use-gpu-relax: OpenMM finds no GPU. Run: pip install 'openmm[cuda12]', or leave the flag out."
    )


def violating(chains: Sequence[Chain]) -> np.ndarray:
    """[n]: the residues with a clash, or a bond or an angle out of bounds. Within them AlphaFold's loss is flat."""
    lengths = [len(x.sequence) for x in chains]
    batch = complex_features(lengths, range(len(chains)), encode("".join(x.sequence for x in chains)), multimer=False)
    atoms = atom37_to_atom14(batch["aatype"], torch.from_numpy(np.concatenate([x.positions for x in chains])))
    with torch.enable_grad():
        loss = torch.stack(list(violations(atoms.requires_grad_(), batch).values())).sum()
        return torch.autograd.grad(loss, atoms)[0].flatten(1).any(1).numpy()


def relax(chains: Sequence[Chain], settings: Settings) -> tuple[list[Chain], MoreAtoms]:
    """-> the chains, and their hydrogens and last oxygens. Residues that still violate are let go in the next round.

    No residue may be X.
    """
    import openmm
    from openmm import app, unit

    field, platform = app.ForceField("amber99sb.xml"), _platform(settings)
    modeller, state = app.Modeller(*_topology(chains)), random.getstate()
    random.seed(0)  # OpenMM places hydrogens by Python's generator.
    try:
        modeller.addHydrogens(field, platform=platform)
        system, pull = field.createSystem(modeller.topology, constraints=app.HBonds), _restraint(modeller)
        system.addForce(pull)
        context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
        context.setPositions(modeller.positions)
        atoms, is_free = list(modeller.topology.atoms()), np.zeros(sum(len(x.sequence) for x in chains), bool)
        positions = np.array(modeller.positions.value_in_unit(unit.nanometer))
        for _ in range(settings.relax_max_outer_iterations):
            for i, atom in enumerate(atoms):
                stiffness = settings.relax_stiffness * (atom.element.symbol != "H" and not is_free[atom.residue.index])
                pull.setParticleParameters(i, i, [stiffness * _KILOJOULES / _NANOMETRES**2, *positions[i]])
            pull.updateParametersInContext(context)
            tolerance = settings.relax_tolerance * _KILOJOULES
            openmm.LocalEnergyMinimizer.minimize(context, tolerance, settings.relax_max_iterations)
            positions = context.getState(getPositions=True).getPositions(asNumpy=True).value_in_unit(unit.nanometer)
            relaxed, more = _chains(chains, atoms, positions / _NANOMETRES)
            if not (faults := violating(relaxed)).any():
                break
            is_free |= faults
    except (openmm.OpenMMException, ValueError) as error:
        raise FoldspeedError(f"OpenMM could not relax it ({str(error)[:200]}).") from error
    finally:
        random.setstate(state)
    return relaxed, more


def _restraint(modeller: Any) -> Any:
    import openmm

    pull = openmm.CustomExternalForce("0.5 * k * ((x - a)^2 + (y - b)^2 + (z - c)^2)")
    for name in "kabc":
        pull.addPerParticleParameter(name)
    for i in range(modeller.topology.getNumAtoms()):
        pull.addParticle(i, [0, 0, 0, 0])
    return pull


def _topology(chains: Sequence[Chain]) -> tuple[Any, Any]:
    from openmm import Vec3, app, unit

    topology, points = app.Topology(), []
    for chain in chains:
        own = topology.addChain(chain.id)
        for place, name in enumerate(THREE_LETTERS[letter] for letter in chain.sequence):
            residue, atoms = (
                topology.addResidue(name, own),
                {x: chain.positions[place, ATOM_INDEX[x]] for x in RESIDUE_ATOMS[name]},
            )
            if place == len(chain.sequence) - 1:  # The mirror image of O in the line from Cα to C.
                axis, bond = atoms["C"] - atoms["CA"], atoms["O"] - atoms["C"]
                atoms["OXT"] = atoms["C"] + 2 * axis * (axis @ bond) / (axis @ axis) - bond
            for atom, position in atoms.items():
                topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue)
                points.append(Vec3(*(position * _NANOMETRES).tolist()))
    topology.createStandardBonds()
    topology.createDisulfideBonds(points * unit.nanometer)
    return topology, points * unit.nanometer


def _chains(chains: Sequence[Chain], atoms: Sequence[Any], positions: np.ndarray) -> tuple[list[Chain], MoreAtoms]:
    whole, more = np.concatenate([x.positions for x in chains]), dict[int, list[tuple[str, np.ndarray]]]()
    for atom, position in zip(atoms, positions, strict=True):
        if atom.name in RESIDUE_ATOMS[atom.residue.name]:
            whole[atom.residue.index, ATOM_INDEX[atom.name]] = position
        else:
            more.setdefault(atom.residue.index, []).append((atom.name, position))
    parts = np.split(whole, list(itertools.accumulate(len(x.sequence) for x in chains)))
    return [replace(chain, positions=part) for chain, part in zip(chains, parts, strict=False)], more
