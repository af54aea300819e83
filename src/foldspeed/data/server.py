"""A client of ColabFold's MMseqs2 server. Nothing else in foldspeed sends a sequence anywhere."""

import http.client
import io
import json
import logging
import random
import re
import tarfile
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import foldspeed
from foldspeed.data import limits
from foldspeed.data.a3m import parse_alignment, query_of
from foldspeed.data.cache import Searches
from foldspeed.errors import FoldspeedError, InputError, SettingError
from foldspeed.files import atomic
from foldspeed.protein.records import Alignment

log = logging.getLogger(__name__)

PUBLIC = "https://api.colabfold.com"
MODES = ("mmseqs2_uniref_env", "mmseqs2_uniref", "mmseqs2_uniref_env_envpair")
PAUSE = (5.0, 10.0)  # Seconds between requests, at least and at most.
_TIMEOUT, _TRIES, _FIRST_NUMBER, _TEMPLATES_AT_ONCE = 60, 5, 101, 20
_ENVIRONMENTAL = "bfd.mgnify30.metaeuk30.smag30.a3m"
_WAY_ROUND = "Try later, give another --host-url, or bring alignments with --alignments or --database."
_T = TypeVar("_T")


class ServerError(FoldspeedError):
    """The server did not give what was asked."""


class _Unusable(Exception):
    """A reply that may be whole next time."""


class Server:
    """`patience` is how many seconds one search may take, with its waits."""

    def __init__(self, url: str, mode: str, complete: bool = False, patience: float = 3600, contact: str = "") -> None:
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[!-~]*)?", url):
            raise SettingError(f"The server's address is {url!r}. Give one that starts with https:// or http://.")
        self.url, self.patience, self.cache = url.rstrip("/"), patience, Searches(url.rstrip("/"))
        self.mode = "all" if mode == "mmseqs2_uniref" else "env"
        self.pair_mode = f"pair{'complete' if complete else 'greedy'}{'-env' * mode.endswith('envpair')}"
        self.agent = " ".join(
            [f"foldspeed/{foldspeed.__version__}", *contact.encode("ascii", "replace").decode().split()]
        )

    def search(self, sequences: Sequence[str]) -> list[tuple[Alignment, str]]:
        """Each protein's alignment, and its hits for templates as an M8 table."""
        with self.cache.alone():
            if new := [x for x in sequences if self.cache.get(self.mode, x) is None]:
                found = self._job("msa", self.mode, new, lambda files: self._alignments(files, new))
                for sequence, texts in zip(new, found, strict=True):
                    self.cache.put(texts, self.mode, sequence)
        entries = [self.cache.get(self.mode, x) or ["", ""] for x in sequences]
        paths = [self.cache.path(self.mode, x) for x in sequences]
        return [(parse_alignment(path, entry[0]), entry[-1]) for path, entry in zip(paths, entries, strict=True)]

    def pair(self, sequences: Sequence[str]) -> list[Alignment]:
        """Alignments of one depth, whose rows belong together."""
        key = self.pair_mode, *(ordered := sorted(sequences))
        with self.cache.alone():
            if (texts := self.cache.get(*key)) is None:
                texts = self._job("pair", self.pair_mode, ordered, lambda files: _pairs(files, ordered))
                self.cache.put(texts, *key)
        return [parse_alignment(self.cache.path(*key), texts[ordered.index(x)]) for x in sequences]

    def structures(self, hits: Sequence[str]) -> Path:
        """The folder in which each hit, such as 4faz_C, has its 4faz.cif if the server has that."""
        folder = self.cache.path("structures").with_suffix("")
        with self.cache.alone():
            folder.mkdir(exist_ok=True)
            new = [x for x in hits if re.fullmatch(r"\w+_\w+", x, re.ASCII) and not (folder / file_of(x)).exists()]
            for some in (new[i : i + _TEMPLATES_AT_ONCE] for i in range(0, len(new), _TEMPLATES_AT_ONCE)):
                files = self._tried(f"template/{','.join(some)}", None, _unpacked)
                for name in files.keys() & map(file_of, some):
                    with atomic(folder / name) as partial:
                        partial.write_bytes(files[name])
        return folder

    def _alignments(self, files: dict[str, bytes], sequences: Sequence[str]) -> list[list[str]]:
        parts = [_blocks(files, name, sequences) for name in ["uniref.a3m"] + [_ENVIRONMENTAL] * (self.mode == "env")]
        hits = files.get("pdb70.m8", b"").decode(errors="replace").replace("\0", "").splitlines(keepends=True)
        return [
            ["".join(blocks), "".join(line for line in hits if line.startswith(f"{number}\t"))]
            for number, blocks in enumerate(zip(*parts, strict=True), _FIRST_NUMBER)
        ]

    def _job(self, kind: str, mode: str, sequences: Sequence[str], read: Callable[[dict[str, bytes]], _T]) -> _T:
        log.info(f"Sending {len(sequences)} sequence{'s' * (len(sequences) > 1)} to {self.url} ({kind}).")
        query = "".join(f">{number}\n{x}\n" for number, x in enumerate(sequences, _FIRST_NUMBER))
        form, deadline = urllib.parse.urlencode({"q": query, "mode": mode}).encode(), time.monotonic() + self.patience
        ticket = None
        while True:
            reply = self._tried(f"ticket/{ticket or kind}", None if ticket else form, _status)
            status = reply["status"]
            if not ticket and status not in ("RATELIMIT", "UNKNOWN") and "id" in reply:
                ticket = urllib.parse.quote(str(reply["id"]), safe="")
            if status == "COMPLETE" and ticket:
                return self._tried(f"result/download/{ticket}", None, lambda data: read(_unpacked(data)))
            if status not in ("PENDING", "RUNNING", "UNKNOWN", "RATELIMIT"):
                what = "is under maintenance" if status == "MAINTENANCE" else f"answered {status[:40]}"
                raise ServerError(f"{self.url} {what}. {_WAY_ROUND}")
            if time.monotonic() > deadline:
                waited = f"after {self.patience:g} s (--msa-timeout)"
                raise ServerError(f"{self.url} still answers {status} {waited}. {_WAY_ROUND}")
            time.sleep(random.SystemRandom().uniform(*PAUSE))

    def _tried(self, path: str, form: bytes | None, read: Callable[[bytes], _T]) -> _T:
        request = urllib.request.Request(f"{self.url}/{path}", form, {"User-Agent": self.agent})
        for attempt in range(_TRIES):
            time.sleep(attempt * random.SystemRandom().uniform(*PAUSE))
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                    return read(response.read(limits.MAX_BYTES))
            except urllib.error.HTTPError as error:
                if error.code == 429 and path.startswith("ticket"):
                    return read(b'{"status": "RATELIMIT"}')
                problem = f"HTTP {error.code}"
                if error.code < 500 and error.code != 429:
                    break
            except (OSError, http.client.HTTPException, _Unusable) as error:
                problem = str(getattr(error, "reason", error)) or type(error).__name__
        raise ServerError(f"{self.url} gave no usable reply to /{path.partition('/')[0]}: {problem}. {_WAY_ROUND}")


def file_of(hit: str) -> str:
    return f"{hit.rpartition('_')[0].lower()}.cif"


def _status(data: bytes) -> dict[str, Any]:
    try:
        reply = json.loads(data)
        return reply | {"status": str(reply["status"])}
    except (ValueError, TypeError, KeyError):
        raise _Unusable("the reply is not a status in JSON") from None


def _unpacked(data: bytes) -> dict[str, bytes]:
    """In memory, so that no name in the archive is ever a path."""
    files, size = {}, 0
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as archive:
            for member in archive:
                name, size = PurePosixPath(member.name), size + member.size
                if name.is_absolute() or ".." in name.parts or not (member.isfile() or member.isdir()):
                    raise _Unusable(f"its archive has the unsafe entry {member.name[:80]!r}")
                if size > limits.MAX_BYTES:
                    raise _Unusable(f"its archive is over the limit of {limits.MAX_BYTES:,} bytes")
                if file := archive.extractfile(member):
                    files[name.name] = file.read()
            archive.fileobj.read(2**20)  # Only its end has the checksum.
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        raise _Unusable("its archive is cut short or damaged") from None
    return files


def _blocks(files: dict[str, bytes], name: str, sequences: Sequence[str]) -> list[str]:
    """One for each sequence, checked so that nothing wrong is cached."""
    blocks = [block.lstrip() for block in files.get(name, b"").decode(errors="replace").split("\0")]
    by_number = {found[1]: block for block in blocks if (found := re.match(r">(\d+)\s", block))}
    texts = [by_number.get(str(number), "") for number in range(_FIRST_NUMBER, _FIRST_NUMBER + len(sequences))]
    for number, (text, sequence) in enumerate(zip(texts, sequences, strict=True), 1):
        try:
            if not text or query_of(parse_alignment(name, text)) != sequence:
                raise _Unusable(f"its {name} has no alignment of chain {number}, {sequence[:12]}...")
        except InputError as problem:
            raise _Unusable(str(problem).removesuffix(".")) from None
    return [text.rstrip("\n") + "\n" for text in texts]


def _pairs(files: dict[str, bytes], sequences: Sequence[str]) -> list[str]:
    texts = _blocks(files, "pair.a3m", sequences)
    if len({text.count("\n>") for text in texts}) > 1:
        raise _Unusable("the chains differ in their number of paired rows")
    return texts
