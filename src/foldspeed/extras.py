"""The optional dependencies, and what to tell a user who lacks one."""

import importlib.util

from foldspeed.errors import SettingError

PACKAGES = {
    "lightning": "lightning",
    "plot": "matplotlib",
    "relax": "openmm",
    "search": "pyhmmer",
    "tensorboard": "tensorboard",
    "triton": "triton",
}


def has(extra: str) -> bool:
    return importlib.util.find_spec(PACKAGES[extra]) is not None


def lacking(extra: str, purpose: str) -> str:
    return f"{purpose} needs {PACKAGES[extra]}. Install the extra `{extra}`, or run: pip install {PACKAGES[extra]}"


def need(extra: str, purpose: str) -> None:
    if not has(extra):
        raise SettingError(lacking(extra, purpose))
