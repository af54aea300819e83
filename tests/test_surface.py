"""A program written against a release keeps working: surface.txt may grow, but never shrink."""

import importlib
import inspect

import typer

import foldspeed as fs
from foldspeed.cli import app
from foldspeed.features import to_device
from tests.support.models import ASSETS

PACKAGES = ("compat", "config", "inject", "lightning", "nn", "ops", "parallel", "predict")
METHODS = {
    "AlphaFold": ("forward", "from_file", "from_preset", "save"),
    "AlphaFoldLoss": ("forward",),
    "Config": ("from_dict", "to_dict"),
    "HybridAdam": ("step",),
    "LossScaler": ("load_state_dict", "scale", "state_dict", "step", "update"),
    "lightning.AlphaFoldModule": ("for_package", "save_weights"),
    "nn.EvoformerBlock": ("forward",),
    "nn.EvoformerStack": ("forward",),
    "ops.Ops": tuple(name for name in vars(fs.ops.Ops) if not name.startswith("_") and name != "backend"),
    "parallel.Parallel": ("follow_freezing", "no_sync", "undo"),
}


def public():
    found = {name: getattr(fs, name) for name in fs.__all__} | {"features.to_device": to_device}
    for package in PACKAGES:
        module = importlib.import_module(f"foldspeed.{package}")
        found |= {f"{package}.{name}": getattr(module, name) for name in module.__all__}
    return found


def surface():
    """Each public name with its arguments in order, and each command with its flags."""
    found = public()
    found |= {f"{owner}.{name}": getattr(found[owner], name) for owner, names in METHODS.items() for name in names}
    for name, x in found.items():
        has_arguments = inspect.isroutine(x) or (inspect.isclass(x) and not issubclass(x, Exception))
        yield name, [y for y in inspect.signature(x).parameters if y != "self"] if has_arguments else []
    for name, command in typer.main.get_command(app).commands.items():
        yield f"foldspeed-{name}", sorted(flag for x in command.params for flag in x.opts if flag.startswith("-"))


def test_every_name_argument_and_flag_is_kept_and_recorded():
    lines = (ASSETS / "stored/surface.txt").read_text().splitlines()
    recorded, present = {name: rest for name, *rest in map(str.split, lines)}, dict(surface())
    before, now = ({(name, x) for name, rest in each.items() for x in ("", *rest)} for each in (recorded, present))
    assert not before - now, "These were released, and must stay."
    assert not now - before, "Add these to surface.txt."
    assert present == recorded, "Arguments must keep their order."


def test_what_is_public_is_documented():
    """A dataclass or a named tuple with no docstring is given its signature as one."""
    described = {name: x for name, x in public().items() if callable(x) or inspect.ismodule(x)}
    assert [name for name, x in described.items() if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []
