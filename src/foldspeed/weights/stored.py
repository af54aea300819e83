"""Our own files: safetensors, with a versioned JSON header under the metadata key "foldspeed"."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foldspeed.config import Config
from foldspeed.errors import InputError, SettingError
from foldspeed.files import AnyPath, atomic

State = dict[str, Tensor]


@dataclass(frozen=True)
class Format:
    kind: str
    version: int

    def write(self, path: AnyPath, config: Config, tensors: Mapping[str, Tensor], **more: Any) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        Config.from_dict(config.to_dict())  # Never write what cannot be read.
        header = {"kind": self.kind, "version": self.version, "config": config.to_dict(), **more}
        with atomic(path) as partial:
            try:
                whole = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
                save_file(whole, partial, {"foldspeed": json.dumps(header)})
            except SafetensorError as error:
                raise OSError(f"{path} could not be written ({error})") from error

    def read(self, path: Path) -> tuple[Config, State, dict[str, Any]]:
        """The configuration, the tensors and the whole header."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {}).get("foldspeed", "null"))
                # Copies, or they would change with the file.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, ValueError, RecursionError) as error:
            raise InputError(path, f"The file is damaged or cut short ({error}). Copy it again.") from error
        if not isinstance(header, dict) or not isinstance(header.get("version"), int):
            raise InputError(path, "This safetensors file was not written by foldspeed. Give one that was.")
        if header.get("kind") != self.kind:
            raise InputError(path, f"This is a {header.get('kind')} file. Give the {self.kind} file.")
        if header["version"] > self.version:
            raise InputError(path, f"Its format is version {header['version']}, which is newer. Upgrade foldspeed.")
        try:
            return Config.from_dict(header.get("config", "missing")), tensors, header
        except SettingError as error:
            raise InputError(path, f"{error} Upgrade foldspeed, or copy the file again.") from error


WEIGHTS = Format("weights", 1)


def save_weights(path: AnyPath, config: Config, state: Mapping[str, Tensor]) -> None:
    WEIGHTS.write(path, config, state)


def expect_tensors(path: Path, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], model: str) -> None:
    """Raise an error that names each tensor that is missing, extra, misshapen or not made of numbers."""
    faults = [f"{name} is missing" for name in expected if name not in found]
    for name, x in found.items():
        if name not in expected:
            faults.append(f"{name} is extra")
        elif x.shape != expected[name].shape:
            faults.append(f"{name} has shape {list(x.shape)}, not {list(expected[name].shape)}")
        elif not x.is_floating_point():
            faults.append(f"{name} holds {x.dtype}, not floats")
        elif not torch.isfinite(x).all():
            faults.append(f"{name} holds NaN or infinity")
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise InputError(path, f"The tensors do not fit {model}: {'; '.join(faults[:8])}{more}. Get the file again.")
