"""Parsing mmCIF text with gemmi."""

import re

import gemmi

from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_SIGN = re.compile(r"^[ \t]*(data_|loop_)", re.MULTILINE | re.IGNORECASE)
_PLACE = re.compile(r"\w+:(\d+)\S*\s+(.*)", re.DOTALL)  # As in gemmi's "string:12:0(345): parse error".


def is_mmcif(text: str) -> bool:
    return bool(_SIGN.search(text, 0, 2**16))


def parse_mmcif(path: AnyPath, text: str) -> gemmi.Structure:
    """The one data block that has atoms. Others, such as a ligand's dictionary, may stand beside it."""
    try:
        document = gemmi.cif.read_string(text.encode("ascii", "replace"))
    except (RuntimeError, ValueError) as error:
        place = _PLACE.match(str(error))
        line, reason = (int(place[1]), place[2]) if place else (None, str(error))
        raise InputError(path, f"The mmCIF is cut short or damaged ({reason}). Save the file again.", line) from error
    blocks = [block for block in document if block.find_values("_atom_site.Cartn_x")]
    if len(blocks) != 1:
        raise InputError(path, f"{len(blocks)} data blocks have coordinates. Give a file with one structure in it.")
    structure = gemmi.make_structure_from_block(blocks[0])
    if any(category.startswith("_ma_") for category in blocks[0].get_mmcif_category_names()):  # ModelCIF's own.
        structure.info["_exptl.method"] = "THEORETICAL MODEL"
    return structure
