"""Weights from one program's format to another's."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from foldspeed.config import Config
from foldspeed.errors import InputError
from foldspeed.files import AnyPath, atomic, check_writable
from foldspeed.model.alphafold import AlphaFold
from foldspeed.weights.deepmind import config_for, to_deepmind
from foldspeed.weights.openfold import to_openfold

_FORMATS = {".safetensors": "foldspeed", ".npz": "DeepMind", ".pt": "OpenFold"}


def convert(source: AnyPath, target: AnyPath, *, overwrite: bool = False) -> Path:
    """Write any weights that foldspeed reads as our .safetensors, DeepMind's .npz or OpenFold's .pt. No value changes.

    The other two formats hold no configuration, so they take only models of DeepMind's sizes.
    """
    target = Path(target)
    if (kind := target.suffix.lower()) not in _FORMATS:
        raise InputError(target, f"Its ending names no format. End it in one of {', '.join(_FORMATS)}.")
    if target.exists() and not overwrite:
        raise InputError(target, "There is such a file already. Choose another name, or pass --overwrite.")
    model = AlphaFold.from_file(source)
    if kind != ".safetensors":
        _check_fits(model, source, kind)
    with suppress(OSError):
        target.parent.mkdir(parents=True, exist_ok=True)
    check_writable(target)
    if kind == ".safetensors":
        model.save(target)
        return target
    with atomic(target) as partial, partial.open("wb") as file:
        if kind == ".pt":
            torch.save(to_openfold(model.state_dict()), file)
        else:
            arrays = to_deepmind(model.state_dict(), model.config)
            np.savez(file, **{name: x.contiguous().numpy() for name, x in arrays.items()})  # type: ignore[arg-type]
    return target


def _check_fits(model: AlphaFold, source: AnyPath, kind: str) -> None:
    def shapes(config: Config) -> dict[str, torch.Size]:  # In these layouts, the number of heads shows too.
        return {name: x.shape for name, x in to_deepmind(AlphaFold.outline(config).state_dict(), config).items()}

    if kind == ".pt" and model.config.multimer:
        raise InputError(source, "Only a monomer's weights can be written for OpenFold. It also reads .npz: use that.")
    if (own := shapes(model.config)) != shapes(config_for(own, "")):
        message = f"{model.config.name} has other sizes than {_FORMATS[kind]}'s models. Keep it as .safetensors."
        raise InputError(source, message)
