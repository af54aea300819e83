"""Writing output so that a reader sees all of a file or none, and two runs never share a folder."""

import hashlib
import logging
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foldspeed.errors import InputError

AnyPath = str | os.PathLike[str]


@contextmanager
def atomic(path: AnyPath) -> Iterator[Path]:
    """Give a temporary path beside `path`. What is written there replaces `path` if the block ends without error."""
    path = Path(path)
    # In a folder of its own, since some writers make temporary files too, and a crash would leave those about.
    folder = path.with_name(f".{secrets.token_hex(6)}.partial")
    folder.mkdir()
    partial = folder / path.name
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # Some writers replace the file with a private one, whatever the umask.
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: AnyPath, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def append_line(path: Path, line: str) -> None:
    """A full disk leaves no part of it."""
    data = f"{line}\n".encode(errors="backslashreplace")
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None


def check_writable(path: Path) -> None:
    """Raise before the work, and not after it, if this file cannot be written."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(path, "This cannot be written. Name a file in a folder that exists and is yours.")


def digest(path: Path) -> str:
    """Tells a later run whether it has been given the same file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    own = os.environ.get("FOLDSPEED_CACHE")
    return Path(own or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "foldspeed")).expanduser()


@contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[None]:
    """Wait, with that message, until no other process or thread is in such a block, if the file system has locks."""
    with path.open("a") as lock:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if waiting:
                        logging.getLogger(__name__).info(waiting)
                    fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def output_folder(path: AnyPath) -> Iterator[Path]:
    """Make the folder, prove that it can be written, and keep other runs out of it until the block ends.

    If the block fails before anything is written, a folder that was made for it is removed.
    """
    path = Path(path)
    is_new = not os.path.lexists(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("a")
    except OSError as error:
        raise InputError(path, f"This cannot be the output folder ({error.strerror}). Choose another.") from error
    with lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(path, "Another run is writing here. Wait for it, or choose another folder.") from error
            except OSError:
                pass  # Some network file systems have no locks.
            else:
                for left_by_a_crash in path.glob(f".{'[0-9a-f]' * 12}.partial"):
                    shutil.rmtree(left_by_a_crash, ignore_errors=True)
        try:
            yield path
        except BaseException:
            with suppress(OSError):
                if is_new and [x.name for x in path.iterdir()] == [".lock"]:
                    (path / ".lock").unlink()
                    path.rmdir()
            raise
