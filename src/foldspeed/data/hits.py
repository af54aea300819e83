"""M8 tables, in which a search lists the structures that resemble each query."""

import csv
import re
from pathlib import Path

from foldspeed.data.text import lines_of, read_text
from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_COLUMNS = 12
_TARGET = re.compile(r"\w[\w-]{0,49}_\w{1,20}", re.ASCII)  # It becomes part of a path.
_NUMBER = re.compile(r"\d[\d.,]{0,30}")


def read_hits(path: AnyPath) -> dict[str, list[str]]:
    """For each query of a user's table its targets, such as 4faz_C, best first."""
    found: dict[str, dict[str, None]] = {}
    for number, line in enumerate(lines_of(read_text(path)), 1):
        cells = _cells(line.strip(" "))
        is_heading = not found and sum(bool(_NUMBER.fullmatch(x)) for x in cells) < 4
        if is_heading or not any(cells) or cells[0].startswith("#"):
            continue
        if len(cells) < _COLUMNS:
            raise InputError(path, f"A hit has {_COLUMNS} columns, but this has {len(cells)}. Mend the row.", number)
        if not cells[0] or not _TARGET.fullmatch(cells[1]):
            cure = "Name the query, and then the entry and its chain, as in 4faz_C."
            raise InputError(path, f"The row begins with {cells[0][:60]!r} and {cells[1][:60]!r}. {cure}", number)
        found.setdefault(cells[0], {})[cells[1]] = None
    if not found:
        raise InputError(path, "This has no hits such as 4faz_C in twelve columns. Give an M8 table.")
    return {query: list(targets) for query, targets in found.items()}


def _cells(line: str) -> list[str]:
    separator = next((x for x in "\t;|," if line.count(x) >= _COLUMNS - 1), " ")
    try:
        row = next(csv.reader([line if separator != " " else " ".join(line.split())], delimiter=separator), [])
    except csv.Error:  # A cell past csv's limit, such as a long alignment.
        row = line.split(None if separator == " " else separator)
    return [x.strip(" \t\"'") for x in row]


def hits_in(table: str) -> list[str]:
    """The targets in a server's answer for one query, best first."""
    rows = (cells for line in table.splitlines() if len(cells := line.split()) >= _COLUMNS)
    return list(dict.fromkeys(cells[1] for cells in rows if _TARGET.fullmatch(cells[1])))


def file_of_hit(folder: Path, hit: str) -> tuple[Path, str]:
    """In a flat folder, or in one that is divided as the PDB's archive is. -> the file and the chain."""
    entry, _, chain = hit.rpartition("_")
    stems = dict.fromkeys((entry.lower(), entry.upper(), entry))
    names = [f"{x}.{kind}{end}" for x in stems for kind in ("cif", "pdb") for end in ("", ".gz")]
    paths = [parent / name for parent in (folder, folder / entry[1:3].lower()) for name in names]
    return next((path for path in paths if path.exists()), paths[0]), chain
