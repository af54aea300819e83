"""The records of a FASTA file, which an A3M file shares, and the chains that a record asks for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foldspeed.data import limits
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import decode, encode

_NOT_IN_A_JOB = re.compile(r"[^A-Za-z:*\s]")
_HEADER, _COMMENT = re.compile(r">(.*)"), re.compile(r"^[^\S\n]*[#;].*", re.MULTILINE)
_SPACES = {code: None for code in range(0x3001) if chr(code).isspace()}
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
    body: str  # All that follows its line, with comments blanked, so that a place can be counted.

    def letters(self) -> str:
        # Splitting is the faster, but takes fifty bytes for each piece.
        return "".join(self.body.split()) if len(self.body) < 2**20 else self.body.translate(_SPACES)

    def refuse(self, path: AnyPath, forbidden: re.Pattern[str]) -> None:
        """Raise at the first forbidden character, if there is one."""
        if found := forbidden.search(self.body):
            cure = next((cure for group, cure in _CURES.items() if found[0] in group), "Remove or replace it.")
            line = self.line + 1 + self.body.count("\n", 0, found.start())
            raise InputError(path, f"{found[0]!r} is not an amino acid. {cure}", line)


def split_records(path: AnyPath, text: str) -> Iterator[Record]:
    """At least one record. Lines that begin with '#' or ';' are comments."""
    headers = (x for x in _HEADER.finditer(text) if not text[text.rfind("\n", 0, x.start()) + 1 : x.start()].strip())
    header = next(headers, None)
    above = _uncommented(text[: header.start()] if header else text)
    if found := re.search(r"\S.{0,29}", above):
        cure = "Put a line such as '>name' above each sequence, and '#' before a title."
        message = f"{found[0].strip()!r} comes before any header, so this is not FASTA or A3M. {cure}"
        raise InputError(path, message, 1 + above.count("\n", 0, found.start()))
    if not header:
        raise InputError(path, "The file holds only comments. Add a line such as '>name', and a sequence below it.")
    line = 1 + above.count("\n")
    while header:
        after = next(headers, None)
        body = text[header.end() + 1 : after.start() if after else None]
        yield Record(header[1].strip(), line, _uncommented(body))
        header, line = after, line + 1 + body.count("\n")


def _uncommented(text: str) -> str:
    return _COMMENT.sub("", text) if "#" in text or ";" in text else text


def record_sequences(path: AnyPath, record: Record) -> list[str]:
    """The chains of a FASTA record, in which ':' separates chains."""
    if (count := 1 + record.body.count(":")) > limits.MAX_CHAINS:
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
