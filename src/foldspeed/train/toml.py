"""A run's settings as a TOML file."""

import re
import tomllib
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from foldspeed.errors import InputError
from foldspeed.train.settings import Plan, Table, flattened, located, overlaid

VERSION = 1
_MOST_BYTES = 2**20
HEADING = "# Every setting of this run. foldspeed writes it anew: to change one, pass a copy with --config.\n"


def read_toml(path: Path) -> Table:
    """-> dotted keys. A relative path in the file starts from the file's folder."""
    from foldspeed.data.text import read_text

    text = read_text(path, _MOST_BYTES)
    try:
        given = dict(flattened(_parsed(text)))
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        cure = 'Write each setting as name = value, with quotes around text: precision = "bf16".'
        if re.search("hex value|Unescaped '.'", str(error)):
            cure = "Put a path with backslashes in single quotes."
        raise InputError(path, f"This is not TOML: {error}. {cure}", int(line[1]) if line else None) from None
    if (version := given.pop("version", VERSION)) != VERSION:
        cure = "Upgrade foldspeed." if type(version) is int and version > VERSION else f"Write version = {VERSION}."
        raise InputError(path, f"Its format is version {version!r}, and not {VERSION}. {cure}")
    return located({key: _plain(x) for key, x in given.items()}, path.parent)


def steps_of(out: Path) -> Table:
    """The step that the run in that folder was last told to stop at, as a setting."""
    for path in (out / "config.toml", out / "config.whole.toml"):
        with suppress(OSError, InputError, KeyError):
            if path.read_bytes().startswith(HEADING.encode()):
                return {"steps": read_toml(path)["steps"]}
    return {}


def value_of(text: str) -> Any:
    """As TOML reads it, or else the text itself."""
    try:
        return _plain(_parsed(f"x = {text}")["x"])
    except (ValueError, RecursionError):
        return text


def _parsed(text: str) -> Table:
    table = tomllib.loads(text)
    repr(table)  # It raises on a number too long to print, which no message could then show.
    return table


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, date) else value


def toml_text(plan: Plan, steps: int) -> str:
    import tomli_w

    run = {key: x for key, x in asdict(plan.run).items() if key not in ("data", "start")}
    whole = {"version": VERSION, "steps": steps, **run, "weights": plan.run.start, **plan.config.to_dict()}
    whole["templates"] = whole["templates"] or False
    text = tomli_w.dumps(overlaid({}, {key: x for key, x in flattened(whole) if x is not None}))
    return HEADING + text.encode(errors="replace").decode()
