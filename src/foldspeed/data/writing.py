"""Writing a predicted structure. Equal input gives equal bytes."""

import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gemmi
import numpy as np

from foldspeed.errors import FoldspeedError
from foldspeed.files import AnyPath, write_text
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX, RESIDUE_ATOMS, THREE_LETTERS

_LETTERS = string.ascii_uppercase + string.ascii_lowercase + string.digits
MoreAtoms = Mapping[int, Sequence[tuple[str, np.ndarray]]]  # Names and positions, by the residue's place in all chains.


def chain_ids() -> Iterator[str]:
    return ("".join(x) for length in itertools.count(1) for x in itertools.product(_LETTERS, repeat=length))


def fits_pdb(chains: Sequence[Chain], more: MoreAtoms | None = None) -> bool:
    """The format has one letter for a chain, four digits for a residue and five for an atom or a chain's end."""
    atoms = sum(int(x.mask.sum()) + 1 for x in chains) + sum(map(len, (more or {}).values()))
    return atoms <= 99_999 and all(len(x.id) == 1 and len(x.sequence) <= 9999 for x in chains)


def write_structure(path: AnyPath, chains: Sequence[Chain], plddt: np.ndarray, more: MoreAtoms | None = None) -> None:
    """As mmCIF if the name ends in .cif, and otherwise as PDB. Each chain is numbered from 1.

    `plddt`, from 0 to 100 for each residue of all chains, is the B-factor.
    """
    placed, is_cif = np.concatenate([x.positions[x.mask > 0] for x in chains]), Path(path).suffix == ".cif"
    fits = is_cif or (((placed > -999.999) & (placed < 9999.999)).all() and fits_pdb(chains, more))
    if not (fits and np.isfinite(placed).all() and np.isfinite(plddt).all()):
        raise FoldspeedError(
            f"{Path(path).name} was not written: the prediction has values that are not numbers, or are too large for "
            "the PDB format. Check the weights."
        )
    structure = _structure(chains, plddt, more or {})
    write_text(path, _mmcif(structure) if is_cif else structure.make_pdb_string())


def write_pdb(path: AnyPath, chain: Chain, plddt: np.ndarray) -> None:
    """`write_structure`, for one chain."""
    write_structure(path, [chain], plddt)


def _mmcif(structure: gemmi.Structure) -> str:
    groups = gemmi.MmcifOutputGroups(True, auth_all=True)
    block = (document := structure.make_mmcif_document(groups)).sole_block()
    components = sorted({name for entity in structure.entities for name in entity.full_sequence})
    kinds = ["peptide linking" if name == "GLY" else "L-peptide linking" for name in components]
    block.set_mmcif_category("_chem_comp.", {"id": components, "type": kinds})
    return document.as_string()


def _structure(chains: Sequence[Chain], plddt: np.ndarray, more: MoreAtoms) -> gemmi.Structure:
    structure, model, start = gemmi.Structure(), gemmi.Model(1), 0
    entities = {sequence: str(i) for i, sequence in enumerate(dict.fromkeys(x.sequence for x in chains), 1)}
    for chain in chains:
        polymer = gemmi.Chain(chain.id)
        for place, letter in enumerate(chain.sequence):
            residue = _residue(chain, place, THREE_LETTERS[letter], plddt[start + place], more.get(start + place, ()))
            residue.entity_id = entities[chain.sequence]
            if len(residue):
                polymer.add_residue(residue)
        model.add_chain(polymer)
        start += len(chain.sequence)
    structure.add_model(model)
    for sequence, name in entities.items():
        entity = gemmi.Entity(name)
        entity.entity_type, entity.polymer_type = gemmi.EntityType.Polymer, gemmi.PolymerType.PeptideL
        entity.subchains = [x.id for x in chains if x.sequence == sequence]
        entity.full_sequence = [THREE_LETTERS[letter] for letter in sequence]
        structure.entities.append(entity)
    structure.name, structure.spacegroup_hm = "prediction", "P 1"
    # No date, which would make two runs differ.
    structure.info["_struct_keywords.pdbx_keywords"] = "PREDICTED STRUCTURE"
    structure.info["_exptl.method"] = "THEORETICAL MODEL"
    return structure


def _residue(
    chain: Chain, place: int, name: str, confidence: float, more: Sequence[tuple[str, np.ndarray]]
) -> gemmi.Residue:
    residue = gemmi.Residue()
    residue.name, residue.seqid, residue.het_flag = name, gemmi.SeqId(place + 1, " "), "A"
    residue.entity_type, residue.subchain, residue.label_seq = gemmi.EntityType.Polymer, chain.id, place + 1
    names = [x for x in RESIDUE_ATOMS[name] or RESIDUE_ATOMS["GLY"] if chain.mask[place, ATOM_INDEX[x]]]
    for atom_name, position in (*((x, chain.positions[place, ATOM_INDEX[x]]) for x in names), *more):
        atom = gemmi.Atom()
        atom.name, atom.element = atom_name, gemmi.Element(atom_name[0])
        atom.pos, atom.occ, atom.b_iso = gemmi.Position(*position.round(3).tolist()), 1.0, round(float(confidence), 2)
        residue.add_atom(atom)
    return residue
