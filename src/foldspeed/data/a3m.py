"""Reading and writing A3M alignments: capitals and '-' are columns, and lower-case letters are insertions."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from foldspeed.data.fasta import JobChain, Record, as_query, split_records
from foldspeed.data.gauge import AlignmentGauge, check_depth
from foldspeed.data.stockholm import is_stockholm, stockholm_records
from foldspeed.data.text import read_text
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import GAP, decode, encode

_NUMBERS = r"[1-9]\d{0,5}(?:, ?[1-9]\d{0,5})*"
_LAYOUT = re.compile(rf"\s*# ?({_NUMBERS})[ \t]+({_NUMBERS})\s*")  # ColabFold's: lengths, then copies.
_LIKE_A_LAYOUT = re.compile(r"\s*#\s*\d+(,\s*\d|\t\d|\\t)")
_ANNOTATION = re.compile(r"(ss_pred|ss_conf|ss_dssp|sa_dssp|aa_pred|aa_dssp)\b")  # HH-suite's, which are not sequences.
_NOT_IN_A_QUERY = re.compile(r"[^A-Za-z.*\s]")
_NOT_IN_A_ROW = re.compile(r"[^-A-Za-z.*\s]")
_SPECIES = re.compile(
    r"(?:tr|sp)\|\w{6,12}\|[A-Za-z0-9]+_([A-Za-z0-9]{1,5})(?:_\d+)?(?![^\s/])|.*?\b(?:OX|TaxID)=(\d+)"
)
_BLOCK = 2**20  # Characters converted at once, since their indices take eight bytes each.
_COMPLEX_ROWS = "Each row of a complex holds every distinct chain side by side, with gaps for a chain that it lacks."


def read_alignment(path: AnyPath) -> Alignment:
    """The alignment of one protein. Its first row is the query."""
    return parse_alignment(path, _text(path))


def parse_alignment(path: AnyPath, text: str) -> Alignment:
    first, *others = _chains(path, text)
    if others or first.alignment is None:
        raise InputError(path, f"This aligns a complex of {len(others) + 1} proteins. Give the alignment of one.")
    return first.alignment


def a3m_chains(path: AnyPath) -> list[JobChain]:
    """The distinct chains of the job that an A3M or Stockholm file stands for."""
    return _chains(path, _text(path))


def _text(path: AnyPath) -> str:
    return read_text(path, watch=AlignmentGauge(path).add)


def _chains(path: AnyPath, text: str) -> list[JobChain]:
    found = stockholm_records(path, text) if is_stockholm(text) else split_records(path, text)
    records = [record for record in found if not _ANNOTATION.match(record.header)]
    check_depth(path, len(records))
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
        species = tuple(x[1] or x[2] if (x := _SPECIES.match(record.header)) else "" for record in records)
        return [JobChain(query, copies[0], Alignment(rows, deletions, species if any(species) else None))]
    cuts = np.cumsum(lengths)[:-1]
    parts = list(zip(np.hsplit(rows, cuts), np.hsplit(deletions, cuts), strict=True))
    present = np.array([(part != GAP).any(axis=1) for part, _ in parts])
    firsts = {(records[i].header, sequences[i]): i for i in np.flatnonzero(present.sum(0) > 1)[::-1]}
    paired = sorted(firsts.values())
    chains = [
        JobChain(decode(part[0]), count, Alignment(part[own], skipped[own]), Alignment(part[paired], skipped[paired]))
        for (part, skipped), own, count in zip(parts, present, copies, strict=True)
    ]
    if len({chain.sequence for chain in chains}) < len(chains):
        raise InputError(path, "Two of its chains are the same protein. List it once, with its number of copies.", 1)
    return chains


def stacked(alignments: Sequence[Alignment]) -> Alignment:
    """Of one query."""
    species = tuple(name for x in alignments for name in x.species or [""] * len(x.rows))
    rows, deletions = np.concatenate([x.rows for x in alignments]), np.concatenate([x.deletions for x in alignments])
    return Alignment(rows, deletions, species if any(species) else None)


def a3m_text(chains: Sequence[JobChain]) -> str:
    """In ColabFold's layout, which `a3m_chains` reads. Insertions are written as x: only their number is kept."""
    names, gaps = [str(number) for number in range(101, 101 + len(chains))], ["-" * len(x.sequence) for x in chains]
    lines = [f"#{','.join(str(len(x)) for x in gaps)}\t{','.join(str(x.copies) for x in chains)}"]
    if len(chains) > 1:
        rows = zip(*(_row_texts(x.paired) if x.paired else [x.sequence] for x in chains), strict=True)
        for number, row in enumerate(rows):
            lines += [f">paired_{number}" if number else ">" + "\t".join(names), "".join(row)]
    for i, chain in enumerate(chains):
        species = chain.alignment and chain.alignment.species
        for number, text in enumerate(_row_texts(chain.alignment) if chain.alignment else [chain.sequence]):
            own = species[number] if species and len(chains) == 1 else ""
            name = f"{names[i]}_{number}" if number else names[i]
            name = f"{name} OX={own}" if own.isdigit() else f"tr|{number:06}|HIT_{own}" if own else name
            lines += [f">{name}", "".join([*gaps[:i], text, *gaps[i + 1 :]])]
    return "\n".join(lines) + "\n"


def _row_texts(alignment: Alignment) -> Iterator[str]:
    for row, deletions in zip(alignment.rows, alignment.deletions, strict=True):
        text = decode(row)
        for column in np.flatnonzero(deletions)[::-1]:
            text = text[:column] + "x" * deletions[column] + text[column:]
        yield text


def query_of(alignment: Alignment) -> str:
    return decode(alignment.rows[0])


def _layout(path: AnyPath, text: str, width: int) -> tuple[list[int], list[int]]:
    first_row = re.search(r"^[ \t]*>", text, re.MULTILINE)
    above = enumerate(text[: first_row.start() if first_row else 0].split("\n"), 1)
    line, given = next(((i, x) for i, x in above if _LAYOUT.fullmatch(x) or _LIKE_A_LAYOUT.match(x)), (0, ""))
    if not given:
        return [width], [1]
    if not (header := _LAYOUT.fullmatch(given)):
        raise InputError(path, "The '#' line needs only the lengths and then the copies. Write it as #14,12 1,1.", line)
    lengths, copies = ([int(number) for number in group.split(",")] for group in header.groups())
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
