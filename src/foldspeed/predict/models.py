"""Which files of weights fold a job."""

import re
from dataclasses import replace
from pathlib import Path

from foldspeed.config import Config, FeatureConfig
from foldspeed.errors import InputError, SettingError
from foldspeed.files import AnyPath, cache_folder
from foldspeed.predict.settings import MODEL_TYPES, Settings
from foldspeed.weights import find_weights

_RELEASED = re.compile(r"model_([1-5])(_ptm|_multimer_v3)?")
_HOW = "Run `foldspeed download` (5.3 GB, CC BY 4.0), or add --download-weights, or name yours with --weights."


def files_for(weights: AnyPath | None, is_complex: bool, settings: Settings) -> list[Path]:
    """A file that is named is the only one. From a folder of DeepMind's, those of the type that suits the job."""
    if weights and settings.data:
        raise SettingError("--weights and --data both say where the weights are. Give one.")
    place = Path(weights or settings.data or cache_folder())
    found = {
        x.stem.removeprefix("params_"): x for x in (*place.glob("params/params_*.npz"), *place.glob("params_*.npz"))
    }
    found = {name: path for name, path in found.items() if _RELEASED.fullmatch(name)}
    if weights and (len(found) < 2 or (place / "weights.safetensors").exists()):
        if (settings.num_models or 1) > 1:
            raise SettingError(
                f"--num-models is {settings.num_models}, but {weights} is one model. Give a folder of more."
            )
        return [find_weights(weights)]

    endings = [MODEL_TYPES[settings.model_type]] if settings.model_type != "auto" else ["_ptm", ""]
    endings = ["_multimer_v3"] if is_complex and settings.model_type == "auto" else endings
    numbers = sorted({*settings.model_order})
    for ending in endings:
        if present := [found[name] for number in numbers if (name := f"model_{number}{ending}") in found]:
            if len(present) >= (settings.num_models or 0):
                return present[: settings.num_models]
            raise InputError(place, f"It has {len(present)} of the {settings.num_models} models asked for. {_HOW}")
    raise InputError(place, f"There are no weights such as params_model_{numbers[0]}{endings[0]}.npz. {_HOW}")


def check_model(path: Path, config: Config, is_complex: bool, settings: Settings) -> None:
    kind = "alphafold2_multimer_v3" if config.multimer else "alphafold2_ptm" if config.heads.pae else "alphafold2"
    if settings.model_type not in ("auto", kind):
        raise InputError(path, f"These are weights of {kind}, not of {settings.model_type}. Leave out --model-type.")
    if is_complex and not config.multimer and settings.model_type == "auto":
        cure = f"Give the multimer's, or --model-type {kind} to fold it as one broken chain, which is less accurate."
        raise InputError(path, f"These are weights of a monomer, but a job is a complex. {cure}")


def tag_of(config: Config) -> str:
    """ColabFold's, such as alphafold2_ptm_model_3."""
    if released := _RELEASED.fullmatch(config.name):
        return f"alphafold2{released[2] or ''}_model_{released[1]}"
    return re.sub(r"[^A-Za-z0-9_.-]", "_", config.name)[:40]


def features_for(config: Config, settings: Settings, has_templates: bool) -> FeatureConfig:
    """As in ColabFold, DeepMind's five models of a type all read as many rows. A monomer's templates take some."""
    own, rows = config.features, (config.features.clusters, config.features.extra_rows)
    if is_released := bool(_RELEASED.fullmatch(config.name)):
        rows = (508, 2048) if config.multimer else (512, 5120)
    taken = own.templates * (is_released and has_templates and not config.multimer)
    given = {
        "clusters": max(1, (settings.max_seq or rows[0]) - taken),
        "extra_rows": rows[1] if settings.max_extra_seq is None else settings.max_extra_seq,
        "recycles": settings.num_recycle,
        "tolerance": settings.recycle_early_stop_tolerance,
    }
    return replace(own, **{name: x for name, x in given.items() if x is not None})  # type: ignore[arg-type]
