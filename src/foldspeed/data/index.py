"""What matching needs to know of each file of a training set. It is read in parallel, once, and kept in the cache."""

import gc
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import foldspeed
from foldspeed.data.examples import alignment_digest, chain_digest
from foldspeed.data.folders import Kind, Remarks, kind_of
from foldspeed.data.library import Source, chains_of
from foldspeed.data.matching import CA, trace_of
from foldspeed.data.structure import NoProtein, read_structure
from foldspeed.errors import InputError
from foldspeed.files import cache_folder, locked, write_text
from foldspeed.workers import cores, in_workers

log = logging.getLogger(__name__)

VERSION = 1
FEWEST_KEPT = 32  # Files. Fewer are read here, and every time.
_AT_ONCE, _MOST_WORKERS, _SECONDS_BETWEEN_LINES = 16, 32, 20
_T = TypeVar("_T")


class ChainEntry(NamedTuple):
    id: str
    sequence: str
    resolved: int  # Residues with a Cα.
    trace: str  # As `trace_of` gives it.
    resolution: float | None
    best_plddt: float | None
    digest: str


class AlignmentEntry(NamedTuple):
    """Of one distinct protein."""

    query: str
    copies: int
    depth: int
    digest: str


class Index:
    """A file is read again when its size or its times have changed. One that was refused is read every time."""

    def __init__(self, kept: Mapping[str, Any] | None = None, workers: int | None = None) -> None:
        self.files: dict[str, list[Any]] = kept["files"] if kept else {}  # A stamp, notes, and then the entries.
        self.derived: dict[str, list[Any]] = kept["derived"] if kept else {}
        self.workers, self.used, self.has_changed = workers, set[str](), False

    def structures(self, paths: Iterable[Path | str], remarks: Remarks) -> Iterator[tuple[str, list[ChainEntry]]]:
        """Of the files that can be read. One with atoms but no protein has no chains."""
        for (path,), rows in self._read([(str(path),) for path in paths], remarks):
            yield path, list(map(ChainEntry._make, rows))

    def alignments(self, sources: Sequence[Source], remarks: Remarks) -> Iterator[tuple[Source, list[AlignmentEntry]]]:
        for source, rows in self._read(sources, remarks):
            yield source, list(map(AlignmentEntry._make, rows))

    def remembered(self, name: str, inputs: Iterable[str], work: Callable[[], _T]) -> _T:
        """The work's result, which must survive JSON. It is done again only if the inputs differ from last time."""
        key = hashlib.sha256("\n".join(inputs).encode(errors="surrogateescape")).hexdigest()
        if self.derived.get(name, [None])[0] != key:
            self.derived[name], self.has_changed = [key, work()], True
        return self.derived[name][1]

    def _read(self, sources: Sequence[Source], remarks: Remarks) -> Iterator[tuple[Source, list[Any]]]:
        here, is_absolute = str(Path.cwd() / "_")[:-1], os.path.isabs
        keys, stamps = [x[0] if is_absolute(x[0]) else here + x[0] for x in sources], list(map(stamp_of, sources))
        new = [i for i, key in enumerate(keys) if not stamps[i] or self.files.get(key, [""])[0] != stamps[i]]
        self.used.update(keys)
        for i, summary in zip(new, self._summaries([sources[i] for i in new]), strict=True):
            self.files.pop(keys[i], None)
            if isinstance(summary, InputError):
                remarks.problems.append(summary)
            else:
                self.files[keys[i]], self.has_changed = [stamps[i], *summary], True
        for source, key in zip(sources, keys, strict=True):
            if entry := self.files.get(key):
                remarks.notes += entry[1]
                yield source, entry[2:]

    def _summaries(self, sources: Sequence[Source]) -> Iterator[list[Any] | InputError]:
        parts = [sources[start : start + _AT_ONCE] for start in range(0, len(sources), _AT_ONCE)]
        count = min(min(cores(), _MOST_WORKERS) if self.workers is None else self.workers, len(sources) // FEWEST_KEPT)
        told = time.monotonic()
        with closing(in_workers(_summarise, parts, count if count > 1 else 0)) as results:
            for done, found in enumerate(results):
                if time.monotonic() - told > _SECONDS_BETWEEN_LINES:
                    log.info(f"Indexing: {done * _AT_ONCE:,} of {len(sources):,} files are read.")
                    told = time.monotonic()
                yield from found


@contextmanager
def index_of(folder: Path, workers: int | None = None) -> Iterator[Index]:
    """What was read is kept even if the block is broken off. Processes that share a cache take turns."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()
    path, kept = cache_folder() / f"index-{VERSION}" / f"{name}.json", None
    with ExitStack() as stack:
        if gc.isenabled():  # It would go over millions of new tuples again and again, and find no cycle.
            gc.disable()
            stack.callback(gc.enable)
        with suppress(OSError, ValueError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock"), f"Waiting for another process that reads {folder}."))
            kept = json.loads(path.read_bytes())
        is_ours = isinstance(kept, dict) and kept.get("foldspeed") == foldspeed.__version__  # Readers may be mended.
        index = Index(kept if is_ours else None, workers)
        stack.callback(_keep, index, path)
        yield index
        if len(index.files) > 2 * len(index.used):
            index.files = {key: x for key, x in index.files.items() if key in index.used}


def _keep(index: Index, path: Path) -> None:
    if index.has_changed and len(index.used) >= FEWEST_KEPT:
        kept = {"version": VERSION, "foldspeed": foldspeed.__version__, "files": index.files, "derived": index.derived}
        try:
            write_text(path, json.dumps(kept, separators=(",", ":")))
        except OSError as error:
            cure = "Set FOLDSPEED_CACHE to a folder that you can write to."
            log.warning(f"The index cannot be kept in {path.parent} ({error.strerror}), and will be made again. {cure}")


def stamp_of(source: Source) -> str:
    """It changes when a file does. It is empty if one cannot be examined."""
    try:
        return " ".join([f"{x.st_size}:{x.st_mtime_ns}:{x.st_ctime_ns}" for x in map(os.stat, source)])
    except OSError:
        return ""


def _summarise(sources: Sequence[Source]) -> list[list[Any] | InputError]:
    found: list[list[Any] | InputError] = []
    for source in sources:
        is_structure = len(source) == 1 and kind_of(source[0]) is Kind.STRUCTURE
        try:
            found.append(_of_structure(source[0]) if is_structure else _of_alignment(source))
        except NoProtein:
            found.append([[]])
        except InputError as problem:
            found.append(problem)
    return found


def _of_structure(path: str) -> list[Any]:
    entries = []
    for x in read_structure(path):
        resolved, best = int(x.mask[:, CA].sum()), None if x.plddt is None else float(x.plddt.max())
        entries.append(ChainEntry(x.id, x.sequence, resolved, trace_of(x), x.resolution, best, chain_digest(x)))
    return [[], *entries]


def _of_alignment(source: Source) -> list[Any]:
    chains = chains_of(source, remarks := Remarks())
    return [remarks.notes, *(AlignmentEntry(x.sequence, x.copies, x.depth, alignment_digest(x)) for x in chains)]
