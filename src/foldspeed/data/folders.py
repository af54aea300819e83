"""Finding the files in a folder, and telling their kind from their names."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum
from operator import attrgetter
from pathlib import Path

from foldspeed.errors import InputError
from foldspeed.files import AnyPath


class Kind(Enum):
    FASTA = (".fasta", ".fa", ".faa", ".fas")
    A3M = (".a3m", ".a2m")
    STOCKHOLM = (".sto", ".stk", ".sth")
    TABLE = (".csv", ".tsv")
    STRUCTURE = (".pdb", ".cif", ".ent", ".mmcif")


@dataclass
class Remarks:
    """What reading met on its way: `notes` on what it skipped or chose, `problems` for what it refused."""

    notes: list[str] = field(default_factory=list, kw_only=True)
    problems: list[InputError] = field(default_factory=list, kw_only=True)


_KINDS = {suffix: kind for kind in Kind for suffix in kind.value}


def kind_of(path: Path | str) -> Kind | None:
    return _KINDS.get(_parts(path)[1].lower())


def stem_of(path: Path | str) -> str:
    """A file's name without its extensions: `1abc.v2.PDB.gz` -> `1abc.v2`."""
    return _parts(path)[0]


def _parts(path: Path | str) -> tuple[str, str]:
    name = path.rpartition(os.sep)[2] if isinstance(path, str) else path.name
    stem, dot, suffix = name.rpartition(".")
    if stem and suffix.lower() == "gz":
        stem, dot, suffix = stem.rpartition(".")
    return (stem, dot + suffix) if stem else (dot + suffix, "")


def is_folder(path: Path | str) -> bool:
    """False also where the path cannot be examined, so that reading it as a file says why."""
    return os.path.isdir(path)  # noqa: PTH112


def find_files(
    folder: Path,
    kinds: Collection[Kind],
    remarks: Remarks,
    *,
    recursive: bool = False,
    also: Callable[[str], bool] | None = None,
    without: AnyPath | None = None,
) -> list[str]:
    """The files of these kinds, in an order that depends only on their names. All else is remarked on.

    `also` picks files from the folders within it, when those are not read whole. `without` is one to keep out of.
    The paths are text, since making a Path of each takes longer than all else that a start does with a known file.
    """
    extensions = ", ".join(extension for kind in kinds for extension in kind.value)
    visited, shunned = {folder.resolve()}, without and Path(without).resolve()

    def walk(parent: Path) -> Iterator[str]:
        try:
            entries = sorted(os.scandir(parent), key=attrgetter("name"))
        except OSError as error:
            message = f"The folder cannot be read: {error.strerror}. Check its path and permissions."
            remarks.problems.append(InputError(parent, message))
            return
        start = str(parent / "_")[:-1]
        for entry in entries:
            path = start + entry.name
            if entry.name.startswith("."):  # Such as the ._x.pdb that macOS leaves beside x.pdb.
                remarks.notes.append(f"{path}: skipped, as it is hidden.")
            elif not (is_folder(path) if entry.is_symlink() else entry.is_dir()):
                if kind_of(entry.name) in kinds:
                    yield path
                else:
                    remarks.notes.append(f"{path}: skipped, as it does not end in one of {extensions}.")
            elif also and (picked := sorted(filter(also, map(str, Path(path).glob("[!.]*"))))):
                yield from picked
            elif not recursive:
                remarks.notes.append(f"{path}: skipped, as folders within the folder are not read.")
            elif (real := Path(path).resolve()) in visited:
                remarks.notes.append(f"{path}: skipped, as it is a folder already read under another name.")
            elif real != shunned:
                visited.add(real)
                yield from walk(Path(path))

    return list(walk(folder))
