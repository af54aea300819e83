"""Refusing an alignment that is past a limit while its bytes come in, before it has cost time and memory."""

import re

from foldspeed.data import limits
from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_MARKS = b"\xef\xbb\xbf\xff\xfe"  # Of the byte order.
_NOT_RESIDUES = re.compile(rb"\n[ \t]*[#;].*|[^A-Za-z]")


def check_depth(path: AnyPath, rows: int) -> None:
    if rows > limits.MAX_ROWS:
        raise InputError(
            path, f"The alignment is over the limit of {limits.MAX_ROWS:,} rows. Thin it, as hhfilter does."
        )


class AlignmentGauge:
    """It counts no more than there is, and stays a block behind, so that a small file gets the parser's exact words."""

    def __init__(self, path: AnyPath) -> None:
        self._path, self._waiting, self._unended = path, b"", b"\n"
        self._is_stockholm: bool | None = None
        self._query: re.Pattern[bytes] | None = None  # Its lines, in Stockholm.
        self._rows = self._residues = self._row_bytes = 0

    def add(self, block: bytes) -> None:
        block, self._waiting = self._waiting, block
        if not block:
            return
        # Without its zeros, UTF-16 reads as ASCII.
        block = block.replace(b"\0", b"").replace(b"\r", b"\n")
        if self._is_stockholm is None:
            block = block.lstrip(_MARKS)
            self._is_stockholm = bool(re.match(rb"\s*#\s*STOCKHOLM", block, re.IGNORECASE))
        self._row_bytes = 0 if (b"\n" if self._is_stockholm else b">") in block else self._row_bytes + len(block)
        lines, end, rest = (self._unended + block).rpartition(b"\n")
        self._unended = end + rest
        (self._count_stockholm if self._is_stockholm else self._count_a3m)(lines)
        check_depth(self._path, self._rows)
        if self._residues > limits.MAX_RESIDUES or self._row_bytes > limits.MAX_RECORD_BYTES:
            raise InputError(self._path, f"A row is over the limit of {limits.MAX_RESIDUES:,} residues. Split it.")

    def _count_a3m(self, lines: bytes) -> None:
        if not self._rows and (first := re.search(rb"\n[ \t]*>.*([^>]*)", lines)):
            self._residues = len(_NOT_RESIDUES.sub(b"", first[1]))
        self._rows += lines.count(b"\n>")

    def _count_stockholm(self, lines: bytes) -> None:
        """Each row has a line in every paragraph, and the query's comes first."""
        if not self._query and (first := re.search(rb"\n[ \t]*([^#\s]\S*)", lines)):
            self._query = re.compile(rb"\n[ \t]*%s[ \t]+(\S+)" % re.escape(first[1]))
        *parts, after = self._query.split(lines) if self._query else [b""]
        self._residues += len(b"".join(parts[1::2]).translate(None, b"-._~*"))
        self._rows = (1 if parts else self._rows) + len(re.findall(rb"\n[^#/\s]", after))
