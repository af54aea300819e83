"""A program written against a release keeps working: surface.txt may grow, but never shrink."""

import inspect

import typer

import foldspeed as fs
from foldspeed.cli import app
from foldspeed.predict import Prediction, Settings
from tests.support.models import ASSETS


def surface():
    """Each public name with its arguments, and each command with its flags."""
    public = {name: getattr(fs, name) for name in fs.__all__} | {"Settings": Settings, "Prediction": Prediction}
    public |= {f"{x}.{name}": getattr(public[x], name) for x in ("compat", "nn") for name in public[x].__all__}
    for name, x in public.items():
        has_arguments = inspect.isfunction(x) or (inspect.isclass(x) and not issubclass(x, Exception))
        yield name, [*inspect.signature(x).parameters] if has_arguments else []
    for name, command in typer.main.get_command(app).commands.items():
        yield f"foldspeed-{name}", [flag for x in command.params for flag in x.opts if flag.startswith("-")]


def test_every_name_argument_and_flag_is_kept_and_recorded():
    lines = (ASSETS / "stored/surface.txt").read_text().splitlines()
    recorded = {(name, x) for name, *rest in map(str.split, lines) for x in ("", *rest)}
    present = {(name, x) for name, rest in surface() for x in ("", *rest)}
    assert not recorded - present, "These were released, and must stay."
    assert not present - recorded, "Add these to surface.txt."
