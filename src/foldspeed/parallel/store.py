"""Checkpoints on disk. Each rank writes a safetensors file, and a manifest says where each piece of a tensor belongs.

A folder holds numbered saves. One is written under another name and then renamed, and the one before it is kept.
"""

import hashlib
import json
import math
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foldspeed.errors import InputError
from foldspeed.files import digest, write_text
from foldspeed.parallel.world import World

KIND, VERSION = "checkpoint", 2
MANIFEST = "manifest.json"
_PARTIAL = ".partial"


class Piece(NamedTuple):
    """A box of a tensor of `shape`, whose first corner is at `start`."""

    tensor: Tensor
    shape: tuple[int, ...]
    start: tuple[int, ...]

    @classmethod
    def whole(cls, x: Tensor) -> "Piece":
        return cls(x.detach(), tuple(x.shape), (0,) * x.ndim)

    def take_from(self, other: Tensor, start: Sequence[int] | None = None) -> None:
        """Copies what it has in common with another box of the same tensor, which by default is all of that."""
        start = start or (0,) * other.ndim
        shared = _overlap(start, other.shape, self)
        self.tensor[_box(shared, self.start)] = other[_box(shared, start)]


class _Newer(InputError):
    """It is not damaged, so an earlier save must not stand in for it."""


def saves(folder: Path) -> list[Path]:
    """From the oldest."""
    found = [x for x in folder.glob("*") if re.fullmatch("save-[0-9]{6,}", x.name)]
    return sorted(found, key=_number)


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))


def _file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write(folder: Path, pieces: Mapping[str, Piece], values: Mapping[str, Any], world: World) -> Path:
    """`values` are rank 0's, and go in the manifest. A piece that several ranks hold is written by one of them."""

    def begin() -> Path:
        for left_by_a_crash in folder.glob(f"{_PARTIAL}-*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)
        # A name of its own, or a machine that has cached the last one would write into the save that it became.
        (made := folder / f"{_PARTIAL}-{secrets.token_hex(6)}").mkdir(parents=True)
        return made

    partial, earlier = world.first(begin), world.first(lambda: saves(folder))
    spare = earlier[:-1]
    try:
        if spare:
            _checked(earlier[-1], world)
    except InputError:
        spare = []  # The last whole one is among them.
    boxes = {key: (x.shape, x.start, tuple(x.tensor.shape), x.tensor.dtype) for key, x in pieces.items()}
    tensors = _share_out(world.gather(boxes))
    own = {key: x.tensor for key, x in pieces.items() if any(y[0] == world.rank for y in tensors[key]["pieces"])}
    digests = world.each(lambda: _write_file(partial / _file(world.rank), own))

    def publish() -> Path:
        if missing := [rank for rank in range(world.size) if not (partial / _file(rank)).exists()]:
            raise InputError(folder, f"Rank 0 cannot see what rank {missing[0]} wrote. Use a folder that all share.")
        content = {"kind": KIND, "version": VERSION, "files": digests, "values": values, "tensors": tensors}
        write_text(partial / MANIFEST, json.dumps(content | {"checksum": _checksum(content)}) + "\n")
        _sync(partial)
        save = partial.rename(folder / f"save-{1 + max(map(_number, earlier), default=0):06}")
        _sync(folder)
        for old in spare:
            shutil.rmtree(old.rename(partial))  # Half of a save must not look like a damaged one.
        return save

    return world.first(publish)


def _share_out(boxes: list[dict[str, Any]]) -> dict[str, Any]:
    """Gives each box to that one of its holders which has least to write so far."""
    holders: dict[tuple[Any, ...], list[int]] = {}
    for rank, own in enumerate(boxes):
        for key, box in own.items():
            holders.setdefault((key, *box), []).append(rank)
    loads, tensors = [0] * len(boxes), dict[str, Any]()
    for (key, shape, start, lengths, dtype), ranks in holders.items():
        writer = min(ranks, key=loads.__getitem__)
        loads[writer] += math.prod(lengths) * dtype.itemsize
        entry = tensors.setdefault(key, {"shape": shape, "dtype": str(dtype).removeprefix("torch."), "pieces": []})
        entry["pieces"].append((writer, start, lengths))
    return tensors


def _write_file(path: Path, tensors: Mapping[str, Tensor]) -> str:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not path.parent.is_dir():
        raise InputError(path.parent.parent, "A rank cannot see what rank 0 made here. Use a folder that all share.")
    seen, apart = set[int](), {}
    for key, x in tensors.items():  # safetensors refuses tensors that share memory, as tied weights do.
        x = x.cpu().contiguous()
        apart[key] = x.clone() if x.untyped_storage().data_ptr() in seen else x
        seen.add(x.untyped_storage().data_ptr())
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(apart, path)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written ({error})") from error
    path.chmod(mode)
    _sync(path)
    return digest(path)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Save(NamedTuple):
    """One whose checksums are right."""

    path: Path
    values: dict[str, Any]
    tensors: dict[str, Any]

    def shapes(self, prefix: str = "") -> dict[str, tuple[int, ...]]:
        return {key: tuple(x["shape"]) for key, x in self.tensors.items() if key.startswith(prefix)}

    def dtype(self, key: str) -> torch.dtype:
        return getattr(torch, self.tensors[key]["dtype"])

    def expect(self, pieces: Mapping[str, Piece], prefix: str = "") -> None:
        """Raise unless these are all the tensors whose names start so, in their shapes."""
        shapes = self.shapes(prefix)
        faults = [f"{key} is extra" for key in shapes if key not in pieces]
        for key, x in pieces.items():
            if key not in shapes:
                faults.append(f"{key} is missing")
            elif shapes[key] != x.shape:
                faults.append(f"{key} has shape {list(shapes[key])}, not {list(x.shape)}")
        if faults:
            more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
            cure = "Load it into the model that it was saved from."
            raise InputError(self.path, f"It does not fit the model: {'; '.join(faults[:8])}{more}. {cure}")

    def read(self, pieces: Mapping[str, Piece]) -> None:
        """Fills the pieces, from whichever stored ones they overlap."""
        from safetensors import safe_open

        with ExitStack() as stack:
            files: dict[int, Any] = {}

            def stored(key: str, rank: int) -> Tensor:
                if rank not in files:
                    files[rank] = stack.enter_context(safe_open(self.path / _file(rank), "pt"))
                return files[rank].get_tensor(key)

            for key, piece in pieces.items():
                for rank, start, lengths in self.tensors[key]["pieces"]:
                    if all(low < high for low, high in _overlap(start, lengths, piece)):
                        piece.take_from(stored(key, rank), start)


def _overlap(start: Sequence[int], lengths: Sequence[int], piece: Piece) -> list[tuple[int, int]]:
    edges = zip(start, lengths, piece.start, piece.tensor.shape, strict=True)
    return [(max(a, b), min(a + m, b + n)) for a, m, b, n in edges]


def _box(edges: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low - first, high - first) for (low, high), first in zip(edges, origin, strict=True))


def newest(folder: Path, world: World) -> Save | None:
    """The last save that is whole, with a warning for each later one. It raises if all are damaged."""
    problems: list[InputError] = []
    for path in reversed(world.first(lambda: [folder] if (folder / MANIFEST).exists() else saves(folder))):
        try:
            save = _checked(path, world)
        except _Newer:
            raise
        except InputError as problem:
            problems.append(problem)
            continue
        for each in problems if world.rank == 0 else ():
            warnings.warn(f"{each} The save before it, {path}, is used.", RuntimeWarning, stacklevel=3)
        return save
    if problems:
        cure = "There is no whole save before it. Copy the checkpoint again."
        raise InputError(problems[0].file, f"{problems[0].message} {cure}")
    return None


def _checked(path: Path, world: World) -> Save:
    content = world.first(lambda: _manifest(path / MANIFEST))

    def check() -> None:
        for rank in range(world.rank, len(content["files"]), world.size):
            if not (file := path / _file(rank)).is_file():
                raise InputError(file, "This part of the checkpoint is missing.")
            if digest(file) != content["files"][rank]:
                raise InputError(file, "Its checksum is wrong: the file is damaged, or is from another save.")

    world.each(check)
    return Save(path, content["values"], content["tensors"])


def _manifest(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["kind"] == KIND and content["version"] > VERSION:
            raise _Newer(path, f"Its format is version {content['version']}, which is newer. Upgrade foldspeed.")
        if content.pop("checksum") == _checksum(content):
            return content
    except FileNotFoundError:
        raise InputError(path, "This part of the checkpoint is missing.") from None
    except _Newer:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise InputError(path, "The file is damaged or cut short.")
