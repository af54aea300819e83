"""What a run keeps in its output folder, and how it takes up from there."""

import itertools
import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from foldspeed.config import Config, parse
from foldspeed.errors import InputError
from foldspeed.files import write_text
from foldspeed.parallel import store
from foldspeed.parallel.world import ALONE, World
from foldspeed.train.settings import Plan, Run
from foldspeed.train.toml import HEADING, toml_text
from foldspeed.train.trainer import Trainer
from foldspeed.weights import Format, expect_tensors, save_weights

_LISTING = {"kind": "foldspeed data", "version": 1}
_MOST_NAMED = 5
_SINGLE_FILE = Format("checkpoint", 1)


@dataclass(frozen=True)
class Saved:
    path: Path
    plan: Plan
    steps: int
    state: store.Save | dict[str, torch.Tensor]  # The second is of version 1.
    scaler: dict[str, Any] | None = None


class RunFolder:
    """Every rank calls each method down to `clear`."""

    def __init__(self, path: Path, world: World = ALONE) -> None:
        self.world = world
        self.checkpoint, self._single_file = path / "checkpoint", path / "checkpoint.safetensors"
        self.weights, self.best = path / "weights.safetensors", path / "best.safetensors"
        self.metrics, self.listing, self._toml = path / "metrics.jsonl", path / "data.jsonl", path / "config.toml"
        self.validation = path / "validation.jsonl"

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
            plan = Plan(Config.from_dict(header["config"]), parse(Run, header["run"], "run"))
            return Saved(path, plan, int(header["steps"]), state, header.get("scaler"))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(path, f"This is no checkpoint of a run ({error}). Choose another folder.") from error

    def _has_single_file(self) -> bool:
        for path in (
            () if self._single_file.exists() else (self.weights, self.best, self.metrics, self.validation, self.listing)
        ):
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
            expect_tensors(saved.path, saved.state, shapes, saved.plan.config.name)
            for key, piece in pieces.items():
                piece.take_from(saved.state.pop(key))
        if trainer.scaler and saved.scaler:
            trainer.scaler.load_state_dict(saved.scaler)

    def save(self, trainer: Trainer, run: Run) -> None:
        config = trainer.model.config.to_dict()
        Config.from_dict(config)  # Never write what cannot be read.
        header = {"config": config, "run": asdict(run), "steps": trainer.steps}
        header |= {"scaler": trainer.scaler.state_dict()} if trainer.scaler else {}
        store.write(self.checkpoint, trainer.pieces(), header, self.world)
        if self.world.rank == 0 and len(store.saves(self.checkpoint)) > 1:
            self._single_file.unlink(missing_ok=True)

    def save_weights(self, trainer: Trainer, path: Path | None = None) -> None:
        """After the checkpoint, since they can be written again from that."""
        average = trainer.whole_average()
        self.world.first(lambda: save_weights(path or self.weights, trainer.model.config, average))

    def clear(self) -> None:
        """Of a run that saved no step."""

        def remove() -> None:
            for path in (self.metrics, self.validation, self.best, self.listing, self._single_file):
                path.unlink(missing_ok=True)
            shutil.rmtree(self.checkpoint, ignore_errors=True)

        self.world.first(remove)

    def describe(self, plan: Plan, steps: int, examples: Iterable[dict[str, Any]], notes: Iterable[str]) -> None:
        """A config.toml of the user's own is spared."""
        is_ours = not self._toml.exists() or self._toml.read_bytes().startswith(HEADING.encode())
        write_text(self._toml if is_ours else self._toml.with_suffix(".whole.toml"), toml_text(plan, steps))
        lines = itertools.chain([_LISTING], examples, ({"note": note} for note in notes))
        write_text(self.listing, "".join(json.dumps(line) + "\n" for line in lines))

    def listed(self) -> dict[str, dict[str, Any]]:
        """By name, the examples that `describe` was last given."""
        try:
            return {x["name"]: x for x in map(json.loads, self.listing.read_bytes().splitlines()) if "digest" in x}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def change_of_data(self, examples: Iterable[dict[str, Any]]) -> str:
        """Those against these, in words."""
        if not (old := {name: line["digest"] for name, line in self.listed().items()}):
            return "other data"
        new = {line["name"]: line["digest"] for line in examples}
        kinds = {
            "new": [name for name in new if name not in old],
            "gone": [name for name in old if name not in new],
            "changed": [name for name in new if old.get(name, new[name]) != new[name]],
        }
        parts = [
            f"{len(names):,} {kind}: {', '.join(names[:_MOST_NAMED])}{', ...' * (len(names) > _MOST_NAMED)}"
            for kind, names in kinds.items()
            if names
        ]
        return f"other data ({'; '.join(parts) or 'the same examples, in another order'})"
