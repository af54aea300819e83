"""What searches have found, kept by the sequence and not by the job, so that each protein is searched once."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foldspeed.errors import InputError
from foldspeed.files import cache_folder, locked, write_text

VERSION = 1


class Searches:
    """Of one source: a server, or a database. An entry is a JSON list of texts, named by the digest of its key."""

    def __init__(self, source: str) -> None:
        self.source, self.folder = source, cache_folder() / f"searches-{VERSION}"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cure = "Set FOLDSPEED_CACHE to a folder that you can write to."
            raise InputError(self.folder, f"Searches cannot be kept here: {error.strerror}. {cure}") from error

    def path(self, *key: str) -> Path:
        return self.folder / f"{hashlib.sha256(json.dumps([self.source, *key]).encode()).hexdigest()}.json"

    def get(self, *key: str) -> list[str] | None:
        try:
            texts = json.loads(self.path(*key).read_bytes())
        except (OSError, ValueError):
            return None
        return texts if isinstance(texts, list) and all(isinstance(text, str) for text in texts) else None

    def put(self, texts: list[str], *key: str) -> None:
        write_text(self.path(*key), json.dumps(texts))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A server is shared, so processes that share this cache ask it one at a time."""
        with locked(self.path("lock").with_suffix(".lock")):
            yield
