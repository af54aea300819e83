"""Fetching DeepMind's weights, which only a command or a flag of that name does."""

import http.client
import logging
import os
import re
import shutil
import tarfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path

from foldspeed.errors import FoldspeedError, SettingError
from foldspeed.files import AnyPath, atomic, cache_folder, locked, write_text

log = logging.getLogger(__name__)

URL = "https://storage.googleapis.com/alphafold/alphafold_params_2022-12-06.tar"
PAUSE = 2.0  # Seconds before another try.
_TRIES, _TIMEOUT = 5, 60
_WANTED = re.compile(r"params_model_[1-5](_ptm|_multimer_v3)?\.npz|LICENSE")


def download(
    folder: AnyPath | None = None, url: str | None = None, on_bytes: Callable[[int, int], None] | None = None
) -> Path:
    """Put DeepMind's weights in `folder`/params, by default in the cache, unless they are there. -> that folder.

    A download that was broken off goes on where it stopped. FOLDSPEED_WEIGHTS_URL or `url` names a mirror.
    """
    target, url = Path(folder or cache_folder()) / "params", url or os.environ.get("FOLDSPEED_WEIGHTS_URL") or URL
    if not re.match("https?://", url):
        raise SettingError(f"The address of the weights is {url!r}. Give one that starts with https:// or http://.")
    target.mkdir(parents=True, exist_ok=True)
    with locked(target / ".lock"):
        listing, partial = target / "downloaded.txt", target / "archive.tar.partial"
        if listing.exists() and all((target / name).exists() for name in listing.read_text().split()):
            return target
        log.info(f"Downloading DeepMind's AlphaFold weights (5.3 GB, licence CC BY 4.0) from {url} to {target}")
        _fetch(url, partial, on_bytes or (lambda *_: None))
        write_text(listing, "".join(f"{name}\n" for name in _unpack(partial, url)))
        partial.unlink()
    return target


def _fetch(url: str, partial: Path, on_bytes: Callable[[int, int], None]) -> None:
    failures, problem, furthest = 0, "", 0
    while failures < _TRIES:
        time.sleep(failures * PAUSE)
        done = partial.stat().st_size if partial.exists() else 0
        request = urllib.request.Request(url, headers={"Range": f"bytes={done}-"} if done else {})
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
                done *= response.status == 206  # A server may ignore the range.
                total = done + int(response.headers.get("Content-Length") or 0)
                if (free := shutil.disk_usage(partial.parent).free) < 2 * total - done:
                    room = f"{(2 * total - done) / 1e9:.1f} GB for a while, but {free / 1e9:.1f} GB is free"
                    raise FoldspeedError(f"The weights need {room} in {partial.parent}. Choose another folder.")
                with partial.open("ab" if done else "wb") as file:
                    while block := response.read(2**20):
                        done += file.write(block)
                        on_bytes(done, max(done, total))
                if done >= total:
                    return
                problem = "the connection was cut"
        except urllib.error.HTTPError as error:
            if error.code == 416:  # There is nothing after what we have.
                return
            problem, failures = f"HTTP {error.code}", failures if error.code >= 500 else _TRIES
            furthest = done
        except (OSError, http.client.HTTPException) as error:
            problem = str(getattr(error, "reason", error))
        failures, furthest = 0 if done > furthest else failures + 1, max(done, furthest)
    raise FoldspeedError(
        f"{url} could not be fetched: {problem}. Run the command again, and it goes on where it stopped."
    )


def _unpack(partial: Path, url: str) -> list[str]:
    """Only files of the names that we know are written, and never by the archive's own paths."""
    try:
        with tarfile.open(partial, "r:") as archive:
            members = archive.getmembers()
            if unsafe := [x.name for x in members if x.name.startswith("/") or ".." in x.name.split("/") or x.issym()]:
                raise tarfile.TarError(f"it has the unsafe entry {unsafe[0][:80]!r}")
            if archive.offset + tarfile.BLOCKSIZE > partial.stat().st_size:
                raise tarfile.TarError("it is cut short")
            wanted = {name: x for x in members if x.isfile() and _WANTED.fullmatch(name := x.name.rpartition("/")[2])}
            if not wanted.keys() - {"LICENSE"}:
                raise tarfile.TarError("it holds no weights")
            for name, member in wanted.items():
                if partial.with_name(name).exists():  # It may be the user's own, fine-tuned.
                    log.info(f"{partial.with_name(name)} is there already, and is kept.")
                    continue
                with atomic(partial.with_name(name)) as path, path.open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
    except tarfile.TarError as error:
        partial.unlink()
        raise FoldspeedError(f"The archive from {url} cannot be used: {error}. Download it again.") from error
    return list(wanted)
