"""Parsing PDB text with gemmi, after checking what it would let pass: it reads a malformed number as 0."""

import re
import string
from collections import Counter
from collections.abc import Iterator

import gemmi

from foldspeed.data import limits
from foldspeed.data.text import lines_of
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.protein.residues import THREE_LETTERS

_ATOM = re.compile(r"ATOM(?![A-Z])|HETATM", re.IGNORECASE)
_LIKE_AN_ATOM = re.compile(r"[A-Z]{3} .[ \d-]{3}\d.   (?:[ \d-]{4}\.\d{3}){3}")
_OTHER_RECORDS = ("TITLE ", "EXPDTA", "REMARK   2", "REMARK   3", "SEQRES", "MODRES", "TER")
_WATERS = {"HOH", "DOD", "WAT", "SOL", "TIP"}
_AMINO_ACIDS = set(THREE_LETTERS.values())
_NUMBER = re.compile(r" *-?\d+ *|[A-Z][0-9A-Z]{3}")  # Past 9999, hybrid-36.
_COORDINATE = re.compile(r" *[-+]?\d*\.\d+")
_FIELDS = (
    ("atom's name", 12, 16, re.compile(r".*\S.*")),  # Before 2007, a ligand's could be " N A".
    ("residue's name", 17, 20, re.compile(r" *\S+ *")),
    ("residue's number", 22, 26, _NUMBER),
    ("x coordinate", 30, 38, _COORDINATE),
    ("y coordinate", 38, 46, _COORDINATE),
    ("z coordinate", 46, 54, _COORDINATE),
)
_WIDTH = 72  # Old files keep a name and a line number where the element and the charge now are.


def parse_pdb(path: AnyPath, text: str) -> gemmi.Structure:
    """The first model, with a letter for each chain that has none."""
    lines = _name_blank_chains(list(_first_model(path, text)))
    # Without its end, a last line that stops after the coordinates is too short for gemmi.
    structure = gemmi.read_pdb_string("\n".join(lines) + "\n", max_line_length=_WIDTH)
    remarks = " ".join(line for line in lines if line.startswith(("TITLE ", "REMARK   2")))
    if "_exptl.method" not in structure.info:
        if re.search("FOLD.* PREDICTION", remarks):
            structure.info["_exptl.method"] = "THEORETICAL MODEL"
        elif "RESOLUTION. NOT APPLICABLE" in remarks:
            structure.info["_exptl.method"] = "NOT APPLICABLE"
    return structure


def _first_model(path: AnyPath, text: str) -> Iterator[str]:
    """The lines that matter, in capitals but for the chain's id."""
    first_atom, ended, residue, residues = None, False, "", Counter[str]()
    for number, line in enumerate(lines_of(text), 1):
        line = line.encode("ascii", "replace").decode().strip()
        capitals = line.upper()
        if _ATOM.match(line):
            if capitals[17:20] in _WATERS:  # Simulations number more of them than the columns hold.
                continue
            if ended and line[12:27] == first_atom:  # The next frame of a trajectory.
                return
            if ended:
                raise InputError(path, "Atoms follow the END line. Remove that line, or split the file there.", number)
            _check_atom(path, capitals, number)
            first_atom = first_atom or line[12:27]
            # A blank id may stand for many chains. Those are counted once they are told apart.
            if capitals[17:20] in _AMINO_ACIDS and line[20] == " " != line[21] and line[21:27] != residue:
                residue, residues[line[21]] = line[21:27], residues[line[21]] + 1
                if residues[line[21]] > limits.MAX_RESIDUES:
                    message = f"Chain {line[21]} is over the limit of {limits.MAX_RESIDUES:,} residues. Split it."
                    raise InputError(path, message, number)
            # CHARMM's residue names run on into the column where gemmi would read half a chain id.
            start = capitals[:20] + (line[20] if line[21] != " " else " ")
            yield start + line[21] + capitals[22:]
        elif ended or capitals.startswith("#"):
            continue
        elif capitals.startswith("SEQRES"):
            yield capitals[:10] + line[10:12] + capitals[12:]
        elif capitals.startswith(_OTHER_RECORDS):
            yield line if capitals.startswith("MODRES") else capitals
        elif first_atom and capitals.startswith(("ENDMDL", "MODEL ")):
            return
        elif first_atom and capitals[:6].rstrip() == "END":
            ended = True
        elif not capitals.startswith(("REMARK", "SIGATM")) and _LIKE_AN_ATOM.search(capitals):
            raise InputError(path, f"This atom's line begins with {line[:6]!r}. Begin it with ATOM or HETATM.", number)


def _check_atom(path: AnyPath, line: str, number: int) -> None:
    for name, start, end, pattern in _FIELDS:
        if len(line) < end or not pattern.fullmatch(line, start, end):
            found = f"Columns {start + 1}-{end} must hold the {name}, but hold {line[start:end]!r}."
            raise InputError(path, f"{found} The line is cut short or out of place: save the file again.", number)


def _name_blank_chains(lines: list[str]) -> list[str]:
    """A new chain begins where the numbering starts again, after a TER line or in another segment."""
    taken = {line[21] for line in lines if _ATOM.match(line)}
    free = [letter for letter in string.ascii_uppercase + string.ascii_lowercase if letter not in taken] or ["_"]
    chain, last, segment, closed, named = 0, None, "", False, []
    for line in lines:
        if line.startswith("SEQRES") and line[10:12] == "  ":
            line = line[:11] + free[0] + line[12:]
        elif line.startswith("TER"):
            closed = True
        elif _ATOM.match(line) and line[21] == " ":
            if line.startswith("ATOM") and not line[22].isalpha():
                if last is not None and int(line[22:26]) < last and (closed or line[72:76] != segment):
                    chain = min(chain + 1, len(free) - 1)
                last, segment, closed = int(line[22:26]), line[72:76], False
            line = line[:21] + free[chain] + line[22:]
        named.append(line)
    return named
