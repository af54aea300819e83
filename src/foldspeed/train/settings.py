"""All that a run can be told, and how a preset, a TOML file, flags and a saved run add up to that."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from foldspeed.config import LEAST_PLDDT, PRESETS, Config, parse
from foldspeed.config import preset as named_preset
from foldspeed.errors import SettingError

Table = dict[str, Any]


@dataclass(frozen=True)
class DatasetSettings:
    """Down to `local_pdb_path`, these are as in `predict`."""

    alignments: str | None = None
    msa_mode: str | None = None
    host_url: str | None = None
    msa_timeout: float = 3600
    database: str | None = None
    templates: tuple[str, ...] = ()
    search_templates: bool = False
    max_template_date: str | None = None
    max_template_hits: int = 20
    pdb_hit_file: str | None = None
    local_pdb_path: str | None = None

    skip_unreadable: bool = False
    keep_unaligned: bool = False
    template_identity: float = 0.98  # A template that is so identical counts as the protein itself.
    cluster_identity: float = 0.4
    sampling: Literal["cluster", "uniform"] = "cluster"
    least_plddt: float = LEAST_PLDDT
    predicted_share: float | None = None  # Of the examples that are drawn. None leaves it to the sampling.


@dataclass(frozen=True)
class ValidationSettings:
    fraction: float | None = None  # Of the clusters. None is a tenth, rounded down, and no more than `examples`.
    every: int = 200
    examples: int = 20  # The most that are scored.
    crop: int = 768
    seed: int = 0  # Apart from the run's, so that runs can be compared.


@dataclass(frozen=True)
class TuningSettings:
    freeze: tuple[str, ...] = ()
    unfreeze: tuple[str, ...] = ()
    lora_rank: int = 0
    lora_scale: float = 2.0
    lora_targets: tuple[str, ...] = ("evoformer", "structure")

    def check(self) -> None:
        if not self.lora_rank and (self.lora_targets, self.lora_scale) != (
            TuningSettings.lora_targets,
            TuningSettings.lora_scale,
        ):
            raise SettingError("There are no adapters without a rank. Give --lora-rank too.")
        if self.unfreeze and not (self.freeze or self.lora_rank):
            raise SettingError("Nothing is frozen for --unfreeze to thaw. To train only that, add --freeze '*'.")


@dataclass(frozen=True)
class Run:
    """What a run has besides its `Config`. `data` and `weights` are digests; a random start has no `weights`."""

    seed: int = 0
    batch_size: int = 1
    data: str = ""
    weights: str | None = None
    precision: str = "auto"
    backend: str = "auto"
    loss_scaling: dict[str, Any] = field(default_factory=dict)
    start: str | None = None  # Where those weights were.
    dataset: DatasetSettings = DatasetSettings()
    validation: ValidationSettings = ValidationSettings()
    tuning: TuningSettings = TuningSettings()


class Plan(NamedTuple):
    config: Config
    run: Run


FLAGS = {
    **{
        name: name
        for name in ("preset", "steps", "seed", "weights", "batch_size", "accumulate", "precision", "backend")
    },
    "loss_scaling": "loss_scaling",
    **{name: f"train.{name}" for name in ("learning_rate", "schedule", "warmup_steps")},
    **{x.name: f"dataset.{x.name}" for x in fields(DatasetSettings)},
    **{x.name: f"tuning.{x.name}" for x in fields(TuningSettings)},
    "crop": "features.crop",
    "max_seq": "features.clusters",
    "max_extra_seq": "features.extra_rows",
    "num_recycle": "features.training_recycles",
    "loss_weights": "loss",
    "validation_fraction": "validation.fraction",
    "validate_every": "validation.every",
}
"""The arguments of `train`, and the keys that they set."""

PATHS = (
    "weights",
    *(f"dataset.{x}" for x in ("alignments", "database", "templates", "pdb_hit_file", "local_pdb_path")),
)
_PLACES = (*PATHS, "start", "data")  # What is there is compared by its content.
_FREE = (  # They change no result but by rounding.
    *("precision", "backend", "loss_scaling", "validation.every", "train.checkpoint_activations"),
    *("dataset.msa_timeout", "dataset.skip_unreadable", "dataset.host_url"),
)
_OF_CONFIG = {x.name for x in fields(Config)}


def flattened(table: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from flattened(value, f"{start}{key}.") if isinstance(value, Mapping) else [(f"{start}{key}", value)]


def overlaid(table: Mapping[str, Any], given: Mapping[str, Any]) -> Table:
    """`given` has keys such as "train.learning_rate"."""
    found = dict(table)
    for key, value in given.items():
        first, _, rest = key.partition(".")
        inner = found.get(first)
        found[first] = overlaid(inner if isinstance(inner, dict) else {}, {rest: value}) if rest else value
    return found


def located(given: Mapping[str, Any], folder: Path) -> Table:
    """With its paths made absolute, from that folder."""

    def absolute(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return [*map(absolute, x)]
        return str(folder.absolute() / os.path.expanduser(x)) if isinstance(x, str | os.PathLike) else x  # noqa: PTH111

    return {key: absolute(x) if key in PATHS else x for key, x in given.items()}


@dataclass(frozen=True)
class Request:
    """What was asked for this time. `given` has dotted keys, and those that it lacks keep their values."""

    preset: str | Config | None
    steps: int
    given: Table

    def plan(self, saved: Plan | None, of_weights: Callable[[str], Config], has_begun: bool = True) -> Plan:
        own = {key: x for key, x in self.given.items() if key.partition(".")[0] not in _OF_CONFIG}
        run = parse(Run, overlaid(asdict(saved.run if saved else Run()), own), "")
        base = self._base(run, saved, of_weights)
        given = {key: x for key, x in self.given.items() if key not in own}
        config = parse(Config, overlaid(base.to_dict(), given), "")
        if "train.schedule" in given and not (
            saved and has_begun and saved.config.train.schedule == config.train.schedule
        ):
            start = given.get("train.decay_start", config.train.warmup_steps)
            whole = {
                "train.decay_start": start,
                "train.decay_steps": max(1, self.steps - start),
                "train.decay_to": 0.05,
            }
            config = parse(Config, overlaid(base.to_dict(), whole | given), "")
        return Plan(config.for_weights_of(base) if run.weights else config, run)

    def _base(self, run: Run, saved: Plan | None, of_weights: Callable[[str], Config]) -> Config:
        if saved and self.preset in (None, saved.config.name):
            return saved.config
        chosen = named_preset(self.preset) if isinstance(self.preset, str) else self.preset
        if not run.weights:
            return chosen or Config()
        own = saved.config if saved else of_weights(run.start or "")
        config = (chosen or own).for_weights_of(own)
        return config if isinstance(self.preset, Config) else _for_fine_tuning(config, run.tuning.lora_rank > 0)


def _for_fine_tuning(config: Config, has_lora: bool) -> Config:
    """Adam starts cold on weights that are good already, and the average must keep up with a short run."""
    recipe, usual = config.train, PRESETS.get(config.name, Config()).train.learning_rate
    rate, decay = usual if has_lora else min(recipe.learning_rate, usual / 5), min(recipe.average_decay, 0.99)
    recipe = replace(recipe, learning_rate=rate, warmup_steps=50, schedule="constant", average_decay=decay)
    return replace(config, train=recipe)


def changes(before: Plan, after: Plan, strictly: bool = False) -> dict[str, str]:
    """By key, what a run had and has now, in words. `strictly` spares nothing but where files are."""
    old, new = (dict(flattened(asdict(x.run) | x.config.to_dict())) for x in (before, after))
    if old["name"] != new["name"]:
        return {"name": f"preset {old['name']} (now {new['name']})"}
    found = {"weights": "other starting weights"} if old["weights"] != new["weights"] else {}
    for key in old | new:
        if old.get(key) != new.get(key) and not {key, key.partition(".")[0]} & {*_PLACES, *(() if strictly else _FREE)}:
            was, now = (
                "none" if x in (None, ()) else list(x) if type(x) is tuple else x for x in (old.get(key), new.get(key))
            )
            found[key] = f"{key if '.' in key else key.replace('_', ' ')} {was} (now {now})"
    return found
