"""Reading A3M alignments: capitals and '-' are columns, and lower-case letters are insertions."""

import re
from collections.abc import Sequence

import numpy as np

from foldspeed.data.fasta import JobChain, Record, as_query, split_records
from foldspeed.data.text import AnyPath, read_text
from foldspeed.errors import InputError
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import GAP, decode, encode

_NUMBERS = r"[1-9]\d{0,5}(?:, ?[1-9]\d{0,5})*"
_LAYOUT = re.compile(rf"\s*# ?({_NUMBERS})[ \t]+({_NUMBERS})[ \t]*\n")  # ColabFold's: lengths, then copies.
_ANNOTATION = re.compile(r"(ss_pred|ss_conf|ss_dssp|sa_dssp|aa_pred|aa_dssp)\b")  # HH-suite's, which are not sequences.
_NOT_IN_A_QUERY = re.compile(r"[^A-Za-z.*\s]")
_NOT_IN_A_ROW = re.compile(r"[^-A-Za-z.*\s]")
_BLOCK = 2**20  # Characters converted at once, since their indices take eight bytes each.
_COMPLEX_ROWS = "Each row of a complex holds every distinct chain side by side, with gaps for a chain that it lacks."


def read_alignment(path: AnyPath) -> Alignment:
    """The alignment of one protein. Its first row is the query."""
    first, *others = read_a3m(path)
    if others:
        raise InputError(path, f"This aligns a complex of {len(others) + 1} proteins. Give the alignment of one.")
    return first[0]


def read_a3m(path: AnyPath) -> list[tuple[Alignment, int]]:
    """The alignment and the number of copies of each distinct chain."""
    text = read_text(path)
    records = [record for record in split_records(path, text) if not _ANNOTATION.match(record.header)]
    if not records:
        raise InputError(path, "The file holds only annotation. Add the query and its hits.")
    records[0].refuse(path, _NOT_IN_A_QUERY)
    query = as_query(path, records[0], _letters(path, records[0]))
    lengths, copies = _layout(path, text, len(query))

    sequences = [query, *(_row(path, record, len(query), len(lengths) > 1) for record in records[1:])]
    rows = np.empty((len(sequences), len(query)), np.uint8)
    deletions = np.empty(rows.shape, np.int32)
    step = max(1, _BLOCK // len(query))
    for start in range(0, len(sequences), step):
        block = slice(start, start + step)
        rows[block], deletions[block] = _columns(sequences[block])

    if len(lengths) == 1:
        return [(Alignment(rows, deletions), copies[0])]
    chains, cuts = [], np.cumsum(lengths)[:-1]
    for part, skipped, count in zip(np.hsplit(rows, cuts), np.hsplit(deletions, cuts), copies, strict=True):
        present = (part != GAP).any(axis=1)
        chains.append((Alignment(part[present], skipped[present]), count))
    return chains


def a3m_chains(path: AnyPath) -> list[JobChain]:
    """The chains of the job that an A3M file stands for."""
    return [JobChain(query_of(alignment), copies, alignment) for alignment, copies in read_a3m(path)]


def query_of(alignment: Alignment) -> str:
    return decode(alignment.rows[0])


def _layout(path: AnyPath, text: str, width: int) -> tuple[list[int], list[int]]:
    header = _LAYOUT.match(text)
    if not header:
        return [width], [1]
    lengths, copies = ([int(number) for number in group.split(",")] for group in header.groups())
    line = header.group().count("\n")
    if len(lengths) != len(copies):
        message = f"The '#' line has {len(lengths)} lengths but {len(copies)} numbers of copies. Give one per length."
        raise InputError(path, message, line)
    if sum(lengths) != width:
        cure = _COMPLEX_ROWS if len(lengths) > 1 else "Correct the line, or remove it."
        raise InputError(path, f"The '#' line gives {sum(lengths)} columns, but the query has {width}. {cure}", line)
    return lengths, copies


def _letters(path: AnyPath, record: Record) -> str:
    """In A2M, '.' pads the rows that lack another row's insertion, so it stands for nothing."""
    letters = record.letters().replace(".", "").rstrip("*")
    if "*" in letters:
        record.refuse(path, re.compile(r"\*"))
    return letters


def _row(path: AnyPath, record: Record, width: int, of_complex: bool) -> str:
    """A hit's letters, checked to fill the query's columns."""
    letters = _letters(path, record)
    columns = letters.encode("ascii", "replace").translate(None, b"abcdefghijklmnopqrstuvwxyz")
    if columns.translate(None, b"ABCDEFGHIJKLMNOPQRSTUVWXYZ-"):
        record.refuse(path, _NOT_IN_A_ROW)
    if len(columns) == width:
        return letters
    if len(letters) == width and letters.islower():  # Typed in lower case: as insertions, it would not fit.
        return letters.upper()
    cure = _COMPLEX_ROWS if of_complex else "Check that the file is whole, and aligns to one query only."
    message = f"Row {record.header[:60]!r} has {len(columns)} columns (capitals and '-'), but the query has {width}."
    raise InputError(path, f"{message} {cure}", record.line)


def _columns(sequences: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of one width -> their residues, and the insertions before each, both [rows, n]."""
    characters = np.frombuffer("".join(sequences).encode(), np.uint8)
    places = np.flatnonzero(characters < ord("a")).reshape(len(sequences), -1)
    starts = np.cumsum([0, *map(len, sequences[:-1])])
    residues = encode(characters[places].tobytes().decode()).reshape(places.shape)
    return residues, np.diff(places, prepend=starts[:, None] - 1) - 1
