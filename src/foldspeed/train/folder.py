"""What a run keeps in its output folder, and how it takes up from there."""

import json
import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from foldspeed.config import Config
from foldspeed.errors import InputError
from foldspeed.files import write_text
from foldspeed.parallel import store
from foldspeed.parallel.world import ALONE, World
from foldspeed.train.trainer import Trainer
from foldspeed.weights import Format, expect_tensors, save_weights

_SINGLE_FILE = Format("checkpoint", 1)


@dataclass(frozen=True)
class Run:
    """A run's settings. `data` and `weights` are digests; `weights` is None for a random start."""

    seed: int = 0
    batch_size: int = 1
    data: str = ""
    weights: str | None = None
    precision: str = "auto"
    backend: str = "auto"
    loss_scaling: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Saved:
    path: Path
    config: Config
    run: Run
    steps: int
    state: store.Save | dict[str, torch.Tensor]  # The second is of version 1.
    scaler: dict[str, Any] | None = None


class RunFolder:
    """Every rank calls each method but `log`."""

    def __init__(self, path: Path, world: World = ALONE) -> None:
        self.world = world
        self.checkpoint, self._single_file = path / "checkpoint", path / "checkpoint.safetensors"
        self.weights = path / "weights.safetensors"
        self.metrics = path / "metrics.jsonl"

    def read(self) -> Saved | None:
        """The checkpoint, or None if the folder holds no run."""
        state: store.Save | dict[str, torch.Tensor] | None
        if state := store.newest(self.checkpoint, self.world):
            path, header = state.path, state.values
        elif self.world.first(self._has_single_file):
            path, (_, state, header) = self._single_file, _SINGLE_FILE.read(self._single_file)
        else:
            return None
        try:
            config, run = Config.from_dict(header["config"]), Run(**header["run"])
            return Saved(path, config, run, int(header["steps"]), state, header.get("scaler"))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(path, f"This is no checkpoint of a run ({error}). Choose another folder.") from error

    def _has_single_file(self) -> bool:
        for path in () if self._single_file.exists() else (self.weights, self.metrics):
            if path.exists():
                cure = "Choose another folder."
                raise InputError(path, f"No checkpoint lies beside it, so a new run would overwrite it. {cure}")
        return self._single_file.exists()

    def resume(self, saved: Saved, trainer: Trainer) -> None:
        pieces, trainer.steps = trainer.pieces(), saved.steps
        if isinstance(saved.state, store.Save):
            saved.state.expect(pieces)
            saved.state.read(pieces)
        else:
            shapes = {key: torch.empty(x.shape, device="meta") for key, x in pieces.items()}
            expect_tensors(saved.path, saved.state, shapes, saved.config.name)
            for key, piece in pieces.items():
                piece.take_from(saved.state.pop(key))
        if trainer.scaler and saved.scaler:
            trainer.scaler.load_state_dict(saved.scaler)
        if self.world.rank == 0 and self.metrics.exists():
            # Steps after the checkpoint will be taken again.
            lines = self.metrics.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
            write_text(self.metrics, "".join(line for line in lines[: saved.steps] if line.endswith("\n")))

    def save(self, trainer: Trainer, run: Run) -> None:
        config = trainer.model.config.to_dict()
        Config.from_dict(config)  # Never write what cannot be read.
        header = {"config": config, "run": asdict(run), "steps": trainer.steps}
        header |= {"scaler": trainer.scaler.state_dict()} if trainer.scaler else {}
        store.write(self.checkpoint, trainer.pieces(), header, self.world)
        if self.world.rank == 0 and len(store.saves(self.checkpoint)) > 1:
            self._single_file.unlink(missing_ok=True)

    def save_weights(self, trainer: Trainer) -> None:
        """After the checkpoint, since they can be written again from that."""
        average = trainer.whole_average()
        self.world.first(lambda: save_weights(self.weights, trainer.model.config, average))

    def clear(self) -> None:
        def remove() -> None:
            self.metrics.unlink(missing_ok=True)
            self._single_file.unlink(missing_ok=True)
            shutil.rmtree(self.checkpoint, ignore_errors=True)

        self.world.first(remove)

    def log(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        record = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
