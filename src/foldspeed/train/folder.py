"""What a run keeps in its output folder, and how it takes up from there."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from foldspeed.config import Config
from foldspeed.errors import InputError
from foldspeed.files import write_text
from foldspeed.model import AlphaFold
from foldspeed.train.trainer import Trainer
from foldspeed.weights import Format, expect_tensors, save_weights

CHECKPOINT = Format("checkpoint", 1)


@dataclass(frozen=True)
class Run:
    """A run's settings. `data` and `weights` are digests; `weights` is None for a random start."""

    seed: int = 0
    batch_size: int = 1
    data: str = ""
    weights: str | None = None
    precision: str = "auto"
    backend: str = "auto"


@dataclass(frozen=True)
class Saved:
    config: Config
    run: Run
    steps: int
    state: dict[str, torch.Tensor]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.checkpoint = path / "checkpoint.safetensors"
        self.weights = path / "weights.safetensors"
        self.metrics = path / "metrics.jsonl"

    def read(self) -> Saved | None:
        """The checkpoint, or None if the folder holds no run."""
        if not self.checkpoint.exists():
            for path in (self.weights, self.metrics):
                if path.exists():
                    raise InputError(
                        path, "No checkpoint lies beside it, so a new run would overwrite it. Choose another folder."
                    )
            return None
        config, state, header = CHECKPOINT.read(self.checkpoint)
        try:
            return Saved(config, Run(**header["run"]), int(header["steps"]), state)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(self.checkpoint, f"Its header is damaged ({error}). Copy it again.") from error

    def resume(self, saved: Saved, dtype: torch.dtype, device: torch.device) -> Trainer:
        trainer = Trainer(AlphaFold.outline(saved.config).to_empty(device=device), dtype)
        expect_tensors(self.checkpoint, saved.state, trainer.state(), saved.config.name)
        trainer.restore(saved.state, saved.steps)
        saved.state.clear()
        if self.metrics.exists():
            # Steps after the checkpoint will be taken again.
            lines = self.metrics.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
            write_text(self.metrics, "".join(line for line in lines[: saved.steps] if line.endswith("\n")))
        return trainer

    def save(self, trainer: Trainer, run: Run, with_weights: bool = True) -> None:
        # The checkpoint goes first, since the weights can be written again from it.
        CHECKPOINT.write(self.checkpoint, trainer.model.config, trainer.state(), run=asdict(run), steps=trainer.steps)
        if with_weights:
            save_weights(self.weights, trainer.model.config, trainer.average)

    def log(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        record = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
