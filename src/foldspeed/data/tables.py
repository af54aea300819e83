"""Jobs as the rows of a CSV or TSV file."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from foldspeed.data.fasta import Record
from foldspeed.errors import InputError

SUMMARY = "summary.csv"  # What `predict` writes, and must not take for jobs.
SUMMARY_COLUMNS = (
    "job",
    "rank",
    "model",
    "score",
    "plddt",
    "ptm",
    "iptm",
    "ipsae",
    "chains",
    "residues",
    "recycles",
    "file",
)
_COLUMNS = ("id", "sequence", "a3mpath", "templatepath")
_SEPARATORS = ",\t;|"
_LINES_OF_TITLE = 20


class Row(NamedTuple):
    record: Record  # Its line is the one before, as a FASTA header's is.
    alignment: Path | None
    templates: Path | None


def table_rows(path: Path, text: str, notes: list[str]) -> Iterator[Row]:
    lines = text.split("\n")
    start, separator, names = _header(path, lines)
    if unread := [repr(x[:30]) for x in names if x and x not in _COLUMNS]:
        notes.append(f"{path}: only {', '.join(_COLUMNS)} are read, and not {', '.join(unread[:8])}.")
    reader = csv.reader(
        io.StringIO("\n".join(lines[start + 1 :])), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            number, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                cure = f"Put quotes around a cell that holds {separator!r}."
                raise InputError(
                    path, f"The row has {len(cells)} cells, but the header has {len(names)}. {cure}", number
                )
            given = dict(zip(names, cells, strict=False))
            if any(cells) and not (cells[0].startswith("#") and not given.get("sequence")):
                record = Record(given.get("id", ""), number - 1, given.get("sequence", "").replace("\n", " "))
                yield Row(record, *(_beside(path, given.get(name)) for name in _COLUMNS[2:]))
    except csv.Error as error:
        raise InputError(
            path, f"The row cannot be read ({error}). Check its quotes.", start + 1 + reader.line_num
        ) from None


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    def cells(line: str, separator: str) -> list[str]:
        names = (cell.strip(" \t\"'").lower() for cell in line.split(separator))
        return [re.sub("^(a3m|template)[ _-]path$", r"\1path", name) for name in names]

    for number, line in enumerate(lines[:_LINES_OF_TITLE]):
        for separator in _SEPARATORS:
            if {"id", "sequence"} <= {*(names := cells(line, separator))}:
                if names.count("id") + names.count("sequence") > 2:
                    raise InputError(path, "Two columns have the name id or sequence. Rename one.", number + 1)
                return number, separator, names
    number, first = next((number, line) for number, line in enumerate(lines, 1) if line.strip())
    found = ", ".join(repr(x[:30]) for x in max((first.split(x) for x in _SEPARATORS), key=len)[:8])
    raise InputError(
        path, f"The table needs the columns id and sequence, but has {found}. Add or correct its header.", number
    )


def _beside(table: Path, cell: str | None) -> Path | None:
    """A relative path is looked for beside the table first, and then from where the command runs."""
    if not cell:
        return None
    # Unlike Path's, these do not raise on a name that is too long, or on ~ with an unknown user.
    return table.parent / cell if os.path.exists(table.parent / cell) else Path(os.path.expanduser(cell))  # noqa: PTH110, PTH111
