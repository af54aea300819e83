"""Finding a file of weights, telling its format from its content, and reading it."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foldspeed.config import Config
from foldspeed.errors import InputError
from foldspeed.files import AnyPath
from foldspeed.weights import deepmind, openfold
from foldspeed.weights.stored import WEIGHTS, State, expect_tensors
from foldspeed.weights.unpickling import read_pickled

_FORMATS = "Give one of DeepMind's params_model_*.npz, OpenFold's .pt or .ckpt, or what `foldspeed train` wrote."


def find_weights(path: AnyPath) -> Path:
    """The file itself, or the one file of weights in a folder."""
    path = Path(path)
    if not path.exists():
        if path.name == "best.safetensors" and (last := path.with_name("weights.safetensors")).is_file():
            raise InputError(path, f"There is no such file, as the run has validated nothing. Use {last}.")
        raise InputError(path, f"There is no such file. {_FORMATS}")
    if not path.is_dir():
        return path
    if (path / "weights.safetensors").is_file():
        return path / "weights.safetensors"
    if (path / "latest").is_file():  # DeepSpeed's.
        tag = Path((path / "latest").read_text(errors="replace").strip()).name
        return find_weights(path / tag / "mp_rank_00_model_states.pt")
    files = [*path.glob("*"), *path.glob("params/*")]
    files = sorted(file for file in files if file.suffix.lower() in (".npz", ".safetensors", ".pt", ".ckpt"))
    if len(files) > 1:
        raise InputError(path, f"The folder holds {len(files)} files of weights. Name one, such as {files[0]}.")
    if not files:
        raise InputError(path, f"The folder holds no weights. {_FORMATS}")
    return files[0]


def read_weights(path: AnyPath, expected: Callable[[Config], Mapping[str, Tensor]]) -> tuple[Config, State]:
    """The configuration that a file is for, and its tensors in float32, checked against `expected(config)`."""
    path = find_weights(path)
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputError(path, f"The file cannot be read ({error.strerror}). Check its permissions.") from error
    if start.startswith(b"PK") and _is_of_torch(path):
        state = openfold.from_openfold(path, openfold.weights_in(path, read_pickled(path)))
        config = deepmind.config_for(state, path.name)
        expect_tensors(path, state, expected(config), config.name)
    elif start.startswith(b"PK"):
        arrays = _read_npz(path)
        config = deepmind.config_for(arrays, path.name)
        expect_tensors(path, arrays, deepmind.to_deepmind(expected(config), config), config.name)
        state = deepmind.from_deepmind(arrays, config)
    elif start[8:] == b"{":
        config, state, _ = WEIGHTS.read(path)
        expect_tensors(path, state, expected(config), config.name)
    else:
        raise InputError(path, f"This is not a file of weights. {_FORMATS}")
    return config, {name: x.float() for name, x in state.items()}


def _is_of_torch(path: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        return any(name.endswith("data.pkl") for name in archive.namelist())
    return False


def _read_npz(path: Path) -> State:
    try:
        with np.load(path, allow_pickle=False) as archive:
            if deepmind.is_multimer(archive) and any("/left_gate/" in name for name in archive):
                raise InputError(path, "These are weights of multimer v1 or v2. Give params_model_*_multimer_v3.npz.")
            if not any(name.startswith("alphafold/") for name in archive):
                raise InputError(path, f"This archive holds no AlphaFold parameters. {_FORMATS}")
            return {name: torch.from_numpy(archive[name]) for name in archive}
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise anything, down to a seek before its start.
        raise InputError(path, f"The file is damaged or cut short ({error}). Get it again.") from error
