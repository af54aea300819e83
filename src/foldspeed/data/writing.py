"""Writing a predicted structure."""

import gemmi
import numpy as np

from foldspeed.data.text import AnyPath
from foldspeed.errors import FoldspeedError
from foldspeed.files import write_text
from foldspeed.protein.records import Chain
from foldspeed.protein.residues import ATOM_INDEX, RESIDUE_ATOMS, THREE_LETTERS


def write_pdb(path: AnyPath, chain: Chain, plddt: np.ndarray) -> None:
    """Write a chain, numbered from 1, with its pLDDT [n] in 0..100 as the B-factor. Equal input gives equal bytes."""
    placed = chain.positions[chain.mask > 0]
    if not (((placed > -999.999) & (placed < 9999.999)).all() and np.isfinite(plddt).all()):
        raise FoldspeedError(
            f"{path} was not written: the prediction has values that are not numbers, or are too large for the PDB "
            "format. Check the weights."
        )
    write_text(path, _structure(chain, plddt).make_pdb_string())


def _structure(chain: Chain, plddt: np.ndarray) -> gemmi.Structure:
    names = [THREE_LETTERS[letter] for letter in chain.sequence]
    polymer = gemmi.Chain(chain.id)
    for place, (name, confidence) in enumerate(zip(names, plddt, strict=True)):
        residue = gemmi.Residue()
        residue.name, residue.seqid, residue.het_flag = name, gemmi.SeqId(place + 1, " "), "A"
        residue.entity_type, residue.subchain = gemmi.EntityType.Polymer, chain.id
        for atom_name in RESIDUE_ATOMS[name] or RESIDUE_ATOMS["GLY"]:
            if chain.mask[place, ATOM_INDEX[atom_name]]:
                atom = gemmi.Atom()
                atom.name, atom.element = atom_name, gemmi.Element(atom_name[0])
                atom.pos = gemmi.Position(*chain.positions[place, ATOM_INDEX[atom_name]].tolist())
                atom.occ, atom.b_iso = 1.0, float(confidence)
                residue.add_atom(atom)
        if len(residue):
            polymer.add_residue(residue)

    entity = gemmi.Entity("1")
    entity.entity_type, entity.polymer_type = gemmi.EntityType.Polymer, gemmi.PolymerType.PeptideL
    entity.subchains, entity.full_sequence = [chain.id], names
    model = gemmi.Model(1)
    model.add_chain(polymer)
    structure = gemmi.Structure()
    structure.add_model(model)
    structure.entities.append(entity)
    structure.spacegroup_hm = "P 1"
    # No date, which would make two runs differ.
    structure.info["_struct_keywords.pdbx_keywords"] = "PREDICTED STRUCTURE"
    structure.info["_exptl.method"] = "THEORETICAL MODEL"
    return structure
