"""Stockholm alignments, as jackhmmer writes them. The first row is the query."""

import re

import numpy as np

from foldspeed.data.fasta import Record
from foldspeed.data.text import lines_of
from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_GAPS = np.frombuffer(b"-._~", np.uint8)


def is_stockholm(text: str) -> bool:
    return bool(re.match(r"\s*#\s*STOCKHOLM", text, re.IGNORECASE))


def stockholm_records(path: AnyPath, text: str) -> list[Record]:
    """The rows as A3M has them: a column in which the query has a gap is an insertion."""
    blocks: dict[str, tuple[int, list[str]]] = {}
    descriptions, is_ended = dict[str, str](), False
    for number, line in enumerate(lines_of(text), 1):
        if not (fields := line.split(None, 3)):
            continue
        if is_ended:
            raise InputError(path, "A second alignment follows '//'. Keep one to a file.", number)
        if fields[0] == "//":
            is_ended = True
        elif fields[0] == "#=GS" and len(fields) == 4:
            descriptions[fields[1]] = fields[3]
        elif not fields[0].startswith("#"):
            if len(fields) != 2 or not re.fullmatch(r"[-._~*A-Za-z]+", fields[1]):
                raise InputError(
                    path, "This is not a name and its aligned letters. Correct or remove the line.", number
                )
            blocks.setdefault(fields[0], (number, []))[1].append(fields[1])
    if not blocks or not is_ended:
        raise InputError(path, "The alignment has no rows, or no closing '//'. Check that the file is whole.")

    records, is_insertion = list[Record](), np.zeros(0, bool)
    for name, (number, parts) in blocks.items():
        row = np.frombuffer("".join(parts).upper().replace("*", "-").encode(), np.uint8)
        is_gap = np.isin(row, _GAPS)
        is_insertion = is_insertion if records else is_gap
        if len(row) != len(is_insertion):
            message = f"Row {name[:60]!r} has {len(row)} columns, but the query has {len(is_insertion)}."
            raise InputError(path, f"{message} Check that the file is whole.", number)
        letters = np.where(is_gap, ord("-"), row | is_insertion * np.uint8(32))[~(is_gap & is_insertion)]
        header = f"{name} {descriptions.get(name, '')}".strip()
        records.append(Record(header, number, letters.astype(np.uint8).tobytes().decode()))
    return records
