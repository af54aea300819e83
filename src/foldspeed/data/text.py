"""The one place where a file becomes text, however it was packed, encoded or saved."""

import codecs
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from foldspeed.data import limits
from foldspeed.errors import InputError
from foldspeed.files import AnyPath

_MARKS = (  # UTF-32's mark begins as UTF-16's does, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_REPLACEMENTS = {
    "\0": "",  # Ends each entry of an MMseqs2 database.
    "\x1a": "",  # DOS's end of file.
    "\ufeff": "",  # Joining files leaves byte-order marks in the middle.
    "\u200b": "",
    "\xa0": " ",
    "\r\r\n": "\n",  # Windows line ends, converted twice.
    "\r\n": "\n",
    "\r": "\n",
}
_CONTROL = re.compile(r"[\x02-\x08\x0e-\x19]")  # Not \x01, which joins the titles in NCBI's headers.
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")  # Left by a coloured grep.
_SAMPLE, _BLOCK = 4096, 2**20


class EmptyFile(InputError):
    """There is nothing in it to lose, so a batch can go on without it."""


def read_text(path: AnyPath, most: int | None = None, watch: Callable[[bytes], None] | None = None) -> str:
    """The text of a file, gzipped or not, with '\\n' for its line ends. It is never blank.

    `most` is a limit on its bytes. `watch` sees them as they come, and can refuse a file before all is in memory.
    """
    text = _decode(path, _read_bytes(path, min(most or limits.MAX_BYTES, limits.MAX_BYTES), watch))
    if _CONTROL.search(text, 0, _SAMPLE):
        raise InputError(path, "This is a binary file, not text. Unpack it, or save it as plain text.")
    for old, new in _REPLACEMENTS.items():
        if old[0] in text:  # Looking for one character is many times faster.
            text = text.replace(old, new)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    if not text or text.isspace():
        raise EmptyFile(path, "The file is empty. Fill it in or remove it.")
    return text


def lines_of(text: str) -> Iterator[str]:
    """As `text.split("\\n")`, which would take gigabytes for a large file of short lines."""
    start = 0
    while (end := text.find("\n", start + _BLOCK)) >= 0:
        yield from text[start:end].split("\n")
        start = end + 1
    yield from text[start:].split("\n")


def _read_bytes(path: AnyPath, most: int, watch: Callable[[bytes], None] | None) -> bytearray:
    data = bytearray()
    try:
        with Path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while len(data) <= most and (block := stream.read(_BLOCK)):
                data += block
                if watch:
                    watch(block)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(path, "The gzip file is cut short or damaged. Copy or download it again.") from error
    except FileNotFoundError as error:
        raise InputError(path, "There is no such file or folder. Check the path.") from error
    except IsADirectoryError as error:
        raise InputError(path, "This is a folder. Name a file in it.") from error
    except OSError as error:
        raise InputError(path, f"The file cannot be read: {error.strerror}. Check its path and permissions.") from error
    if len(data) > most:
        raise InputError(path, f"Unpacked, the file is over the limit of {most:,} bytes. Thin or split it.")
    return data


def _decode(path: AnyPath, data: bytearray) -> str:
    encoding = _wide_encoding(data[:_SAMPLE])
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise InputError(path, f"The {encoding.upper()} text is cut short or damaged. Save it as UTF-8.") from error
    # Only names can suffer from a wrong guess: sequences and coordinates are checked to be ASCII.
    return data.decode("cp1252", "replace")


def _wide_encoding(start: bytearray) -> str | None:
    for marks, encoding in _MARKS:
        if start.startswith(marks):
            return encoding
    # With no mark, UTF-16 shows in that nearly every other byte is zero.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > max(0.4 * len(start), 2):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
