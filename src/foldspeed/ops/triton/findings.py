"""What has been found out about a card, kept from run to run: the ops that passed their check, and the fastest tiles.

All of it can be found out again, so a file that cannot be read or written costs only time.
"""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from foldspeed.files import cache_folder, write_text
from foldspeed.ops.triton.cards import Card

FORMAT = 1


class Findings:
    """A file of `{"format", "card", "versions", "checks": {key: miss or ""}, "tiles": {key: tile}}`."""

    def __init__(self, card: Card, path: Path | None) -> None:
        self.card, self.path = card, path
        self.checks, self.tiles = self._read("checks", str), self._read("tiles", list)

    def _read(self, section: str, kind: type) -> dict[str, Any]:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if self.path and (stored := json.loads(self.path.read_bytes()))["format"] == FORMAT:
                return {key: value for key, value in stored[section].items() if isinstance(value, kind)}
        return {}

    def save(self) -> None:
        """With what other processes have found meanwhile."""
        sections = {"checks": self._read("checks", str) | self.checks, "tiles": self._read("tiles", list) | self.tiles}
        header = {"format": FORMAT, "card": self.card.name, "versions": self.card.versions}
        with suppress(OSError):
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_text(self.path, json.dumps(header | sections, indent=1) + "\n")


@functools.cache
def findings(card: Card) -> Findings:
    """Another card, another version of Triton or torch, or any change to this backend starts a new file."""
    digest = hashlib.sha256(repr(card).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    try:
        return Findings(card, cache_folder() / f"triton-{digest.hexdigest()[:16]}.json")
    except RuntimeError:  # The user has no home.
        return Findings(card, None)
