"""The protein chains of a PDB or mmCIF file, as arrays."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import gemmi
import numpy as np

from foldspeed.data import limits
from foldspeed.data.matching import BONDED, lay
from foldspeed.data.mmcif import is_mmcif, parse_mmcif
from foldspeed.data.pairwise import FORBIDDEN, align, identity_scores
from foldspeed.data.pdb import parse_pdb
from foldspeed.data.text import read_text
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX, ATOMS, RESIDUE_ATOMS, THREE_LETTERS

_BACKBONE = RESIDUE_ATOMS["GLY"]
_CAPS = {"ACE", "FOR", "NH2", "NME"}  # Listed in a sequence, but not residues.
_LETTERS = {
    **{name: letter for letter, name in THREE_LETTERS.items()},
    # Force fields name a residue by its protonation.
    **dict.fromkeys(("HID", "HIE", "HIP", "HSD", "HSE", "HSP"), "H"),
    **{"CYX": "C", "CYM": "C", "ASH": "D", "GLH": "E", "LYN": "K"},
    **{"SEC": "C", "ASX": "D", "GLX": "E"},  # As in sequences.
}
_ATOM_NAMES = {("MSE", "SE"): "SD", ("SEC", "SE"): "SG", ("ILE", "CD"): "CD1"}
_NO_RESOLUTION = re.compile("NMR|NOT APPLICABLE", re.IGNORECASE)
_PREDICTED = re.compile("THEORETICAL|PREDICT", re.IGNORECASE)
# ColabFold, AlphaFold and OpenFold say so in nothing but the file's name.
_NAME_OF_A_PREDICTION = re.compile(
    r"(^|_)(un)?relaxed(_rank_|_model_)|_model_\d\w*_(un)?relaxed\.|^ranked_\d|^AF-\w+-F\d"
)
_LIGAND = 4  # Residues. A longer peptide is a chain, whatever its records are called.
_FAR = 1e6  # Å
_NO_PROTEIN = "No protein atoms were found. Give a PDB or mmCIF file with a protein's coordinates."


class NoProtein(InputError):
    """A whole structure of something else, such as DNA."""

    @classmethod
    def of(cls, path: AnyPath) -> Self:
        return cls(path, _NO_PROTEIN)


def read_structure(path: AnyPath) -> list[Chain]:
    """The protein chains of the first model, at least one. The content tells PDB from mmCIF."""
    text = read_text(path)
    try:
        structure = parse_mmcif(path, text) if is_mmcif(text) else parse_pdb(path, text)
    except InputError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(path, f"The structure is damaged ({str(error).strip()}). Save the file again.") from error
    structure.merge_chain_parts()
    parents = {modified.res_id.name: modified.parent_comp_id for modified in structure.mod_residues}
    chains = []
    for source in structure[0] if len(structure) else ():
        if residues := _protein_residues(source):
            chains.append(_chain(path, structure, source.name, residues, parents))
    if not chains:
        raise NoProtein.of(path) if len(structure) and len(structure[0]) else InputError(path, _NO_PROTEIN)
    return chains


def _protein_residues(chain: gemmi.Chain) -> list[gemmi.Residue]:
    """The amino acids of the polymer, without those that are bound to it as ligands."""
    residues: list[gemmi.Residue] = []
    for residue in chain:
        known = residue.name in _LETTERS or gemmi.find_tabulated_residue(residue.name).is_amino_acid()
        if residue.name in _CAPS or not (known or all(residue.find_atom(name, "*") for name in ("N", "CA", "C"))):
            continue
        # Two kinds of residue may share a place as alternatives.
        if not (residues and residue.seqid == residues[-1].seqid and any(atom.has_altloc() for atom in residue)):
            residues.append(residue)
    breaks = [place for place, pair in enumerate(pairwise(residues), 1) if not _bonded(*pair)]
    runs = [(start, end) for start, end in pairwise([0, *breaks, len(residues)]) if _of_polymer(residues[start:end])]
    return residues[runs[0][0] : runs[-1][1]] if runs else []


def _of_polymer(run: list[gemmi.Residue]) -> bool:
    """Writers disagree on HETATM and TER, so residues that are bonded to each other are judged together."""
    if len(run) > _LIGAND or any(residue.entity_type == gemmi.EntityType.Polymer for residue in run):
        return True
    undeclared = len(run) > 1 or any(residue.entity_type == gemmi.EntityType.Unknown for residue in run)
    return undeclared and any(residue.het_flag != "H" for residue in run)


def _bonded(first: gemmi.Residue, second: gemmi.Residue) -> bool:
    a, b = first.find_atom("CA", "*"), second.find_atom("CA", "*")
    return bool(a and b and a.pos.dist(b.pos) < BONDED)


def _chain(
    path: AnyPath, structure: gemmi.Structure, name: str, residues: list[gemmi.Residue], parents: dict[str, str]
) -> Chain:
    observed = "".join(_letter(residue.name, parents) for residue in residues)
    entity = structure.get_entity(residues[0].entity_id or name)
    names = [gemmi.Entity.first_mon(item) for item in entity.full_sequence] if entity else []
    listed = "".join(_letter(item, parents) for item in names if item not in _CAPS)
    if (length := max(len(observed), len(listed))) > limits.MAX_RESIDUES:
        message = f"Chain {name} has {length:,} residues, over the limit of {limits.MAX_RESIDUES:,}. Split it."
        raise InputError(path, message)

    positions = np.zeros((len(residues), len(ATOMS), 3), np.float32)
    mask = np.zeros(positions.shape[:2], np.float32)
    for place, (residue, letter) in enumerate(zip(residues, observed, strict=True)):
        for index, position in _atoms(path, name, residue, letter).items():
            positions[place, index], mask[place, index] = position, 1.0
    resolution, is_predicted = _origin(path, structure)
    chain = Chain(observed, positions, mask, name or "A", resolution, _plddt(residues) if is_predicted else None)
    if listed in ("", observed):
        return chain

    places = _places(residues, observed, listed)
    if (places < 0).any():
        stray = residues[int(np.argmax(places < 0))]
        message = f"{stray.name} {stray.seqid} of chain {name} has no place in the sequence that the file lists for it."
        raise InputError(path, f"{message} Correct or remove the SEQRES lines, or the _entity_poly_seq table.")
    laid = lay(chain, places, len(listed))
    # Where the two disagree, the atoms are those of the residue that was modelled.
    sequence = "".join(given if seen == "-" else seen for seen, given in zip(laid.sequence, listed, strict=True))
    return replace(laid, sequence=sequence)


def _letter(name: str, parents: dict[str, str]) -> str:
    """A modified residue is read as its parent."""
    if letter := _LETTERS.get(name) or _LETTERS.get(parents.get(name, "")):
        return letter
    known = gemmi.find_tabulated_residue(name)
    letter = known.one_letter_code.upper()
    return letter if known.is_amino_acid() and letter in THREE_LETTERS else "X"


def _atoms(path: AnyPath, chain: str, residue: gemmi.Residue, letter: str) -> dict[int, list[float]]:
    """The positions of the heavy atoms that this kind of residue has, by index, from its fullest conformer."""
    wanted = RESIDUE_ATOMS[THREE_LETTERS[letter]] or _BACKBONE
    conformers: dict[str, dict[int, list[float]]] = defaultdict(dict)
    occupancy: dict[str, float] = {}
    for atom in residue:
        name = _ATOM_NAMES.get((residue.name, atom.name), atom.name)
        if name not in wanted:
            continue
        position, fault = atom.pos.tolist(), None
        if not all(abs(coordinate) < _FAR for coordinate in position):  # NaN fails this too.
            fault = "has a coordinate that is not a number in range. Correct or remove it."
        elif ATOM_INDEX[name] in conformers[atom.altloc]:
            fault = "occurs twice. Give each chain its own id, and each residue its own number."
        if fault:
            raise InputError(path, f"Atom {atom.name} of {residue.name} {residue.seqid} in chain {chain} {fault}")
        conformers[atom.altloc][ATOM_INDEX[name]] = position
        occupancy.setdefault(atom.altloc, atom.occ)
    shared = conformers.pop("\0", {})
    return {**conformers[max(conformers, key=occupancy.__getitem__)], **shared} if conformers else shared


def _places(residues: list[gemmi.Residue], observed: str, listed: str) -> np.ndarray:
    """Each residue's place in the listed sequence, or -1. Numbers decide where they fit, as letters may repeat."""

    def fits(places: np.ndarray) -> bool:
        ordered = places[0] >= 0 and places[-1] < len(listed) and (np.diff(places) > 0).all()
        return bool(ordered) and "".join(listed[place] for place in places) == observed

    labels = np.array([(residue.label_seq or 0) - 1 for residue in residues])
    numbers = np.array([(residue.seqid.num or 0) - 1 for residue in residues])
    for places in (labels, numbers):
        if fits(places):
            return places
    skip_listed = [-10.0 if _bonded(*pair) else -0.5 for pair in pairwise(residues)]
    _, places = align(observed, listed, identity_scores(-2.0), FORBIDDEN, np.array([*skip_listed, 0.0]))
    shifted = numbers + int(np.median(places - numbers))
    return shifted if fits(shifted) else places


def _origin(path: AnyPath, structure: gemmi.Structure) -> tuple[float | None, bool]:
    """-> the resolution, and whether this is a prediction."""
    if structure.resolution > 0:
        return structure.resolution, False
    method = dict(structure.info.items()).get("_exptl.method", "")
    is_predicted = bool(_PREDICTED.search(method) if method else _NAME_OF_A_PREDICTION.search(Path(path).name))
    return 0.0 if is_predicted or _NO_RESOLUTION.search(method) else None, is_predicted


def _plddt(residues: list[gemmi.Residue]) -> np.ndarray | None:
    """The B-factors, if they can be that. ESMFold writes them from 0 to 1."""
    values = np.array([(x.find_atom("CA", "*") or x[0]).b_iso for x in residues], np.float32)
    if not (values.min() >= 0 and 0 < values.max() <= 100):
        return None
    return values * 100 if values.max() <= 1 else values
