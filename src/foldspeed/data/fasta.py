"""The records of a FASTA file, which an A3M file shares, and the chains that a record asks for."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foldspeed.data import limits
from foldspeed.data.text import AnyPath
from foldspeed.errors import InputError
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import decode, encode

_NOT_IN_A_JOB = re.compile(r"[^A-Za-z:*\s]")
_CURES = {
    "0123456789": "Remove the position numbers from the sequence.",
    "-.": "Remove the gaps from the query.",
    "*": "A stop may only end a sequence. Remove it, or what follows it.",
    "|": "Only proteins can be folded. Remove parts such as dna|ACGT.",
    ">": "Start each header on a line of its own.",
    ",;/+": "Remove it, or use ':' between the chains of a FASTA record.",
}


@dataclass(frozen=True, eq=False)
class JobChain:
    """One distinct chain of a job."""

    sequence: str
    copies: int = 1
    alignment: Alignment | None = None
    paired: Alignment | None = None  # Row by row with those of the job's other chains.
    with_species: Alignment | None = None  # What to pair by species, if not `alignment`.
    source: Path | None = None  # The file that lent its alignment.

    @property
    def depth(self) -> int:
        return len(self.alignment.rows) if self.alignment else 0


class Record(NamedTuple):
    header: str
    line: int  # The header's.
    lines: list[str]  # All that follow it, with comments blanked, so that a place can be counted.

    def letters(self) -> str:
        return "".join("".join(self.lines).split())

    def refuse(self, path: AnyPath, forbidden: re.Pattern[str]) -> None:
        """Raise at the first forbidden character, if there is one."""
        for number, line in enumerate(self.lines, self.line + 1):
            if found := forbidden.search(line):
                character = found.group()
                cure = next((cure for group, cure in _CURES.items() if character in group), "Remove or replace it.")
                raise InputError(path, f"{character!r} is not an amino acid. {cure}", number)


def split_records(path: AnyPath, text: str) -> list[Record]:
    """At least one record. Lines that begin with '#' or ';' are comments."""
    records: list[Record] = []
    for number, line in enumerate(text.split("\n"), 1):
        line = line.strip()
        if line.startswith(">"):
            records.append(Record(line[1:].strip(), number, []))
        elif records:
            records[-1].lines.append("" if line.startswith(("#", ";")) else line)
        elif line and not line.startswith(("#", ";")):
            cure = "Put a line such as '>name' above each sequence, and '#' before a title."
            raise InputError(
                path, f"{line[:30].strip()!r} comes before any header, so this is not FASTA or A3M. {cure}", number
            )
    if not records:
        raise InputError(path, "The file holds only comments. Add a line such as '>name', and a sequence below it.")
    return records


def record_sequences(path: AnyPath, record: Record) -> list[str]:
    """The chains of a FASTA record, in which ':' separates chains."""
    if (count := 1 + sum(line.count(":") for line in record.lines)) > limits.MAX_CHAINS:
        raise InputError(path, too_many_chains(repr(record.header[:60]), count), record.line)
    record.refuse(path, _NOT_IN_A_JOB)
    parts = [part.rstrip("*") for part in record.letters().split(":")]
    if any("*" in part for part in parts):
        record.refuse(path, re.compile(r"\*"))
    if len(parts) > 1 and not all(parts):
        raise InputError(path, f"{record.header[:60]!r} has an empty chain. Remove the stray ':'.", record.line)
    return [as_query(path, record, part) for part in parts]


def too_many_chains(name: str, count: int) -> str:
    return f"{name} has {count:,} chains, over the limit of {limits.MAX_CHAINS:,}. Fold a part of it."


def as_query(path: AnyPath, record: Record, letters: str) -> str:
    """A record's letters as the model reads them: capitals, with stand-ins for the rare residues."""
    if not letters:
        raise InputError(path, f"{record.header[:60]!r} has no sequence. Add one, or remove the header.", record.line)
    if len(letters) > limits.MAX_RESIDUES:
        message = f"{len(letters):,} residues are over the limit of {limits.MAX_RESIDUES:,}. Split it into domains."
        raise InputError(path, message, record.line)
    return decode(encode(letters.upper()))
