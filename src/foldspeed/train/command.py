"""`train`: from a user's arguments to a request that is known to be sound, and on to the ranks."""

import difflib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from foldspeed.config import Config
from foldspeed.errors import InputError, SettingError
from foldspeed.files import AnyPath, digest
from foldspeed.parallel.launch import count_ranks, launch
from foldspeed.parallel.wrapper import check_plan
from foldspeed.train.settings import FLAGS, Request, Table, flattened, located
from foldspeed.train.toml import read_toml, steps_of
from foldspeed.train.trainer import scaler_for
from foldspeed.weights import find_weights

_STEPS = 1000
_NOT_FOR_USERS = {"data", "start"}  # Of `Run`.


def train(
    data: AnyPath,
    out: AnyPath,
    *,
    preset: str | Config | None = None,
    steps: int | None = None,
    seed: int | None = None,
    weights: AnyPath | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str = "auto",
    devices: int | None = None,
    dap: int = 1,
    zero: int = 0,
    loss_scaling: Mapping[str, Any] | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
    config: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    accept_changes: bool = False,
    **flags: Any,
) -> Path:
    """Train on a folder of structures up to step `steps`, at first 1000, and return the path of the averaged weights.

    The other arguments are named as the command's flags, such as `learning_rate`, `crop` and `lora_rank`. They go
    before `settings`, which has any keys of the TOML file, such as {"train.clip_norm": 1.0}; and those before `config`,
    which is such a file. `on_step` is given each line of `out/metrics.jsonl`.

    If `out` holds a run, it goes on exactly as the unbroken one would have, and settings that are left out keep their
    values. Other settings or data are an error that lists them, unless `accept_changes` is given. `device`, `devices`,
    `dap` and `zero` (see `parallelize`) and `workers` change only the rounding, and may differ each time.
    """
    from foldspeed.train.starting import arithmetic, check_batch, start  # Here, so that `Trainer` needs no gemmi.

    flags |= {"preset": preset, "steps": steps, "seed": seed, "weights": weights, "batch_size": batch_size}
    flags |= {"precision": precision, "backend": backend, "loss_scaling": loss_scaling}
    for name in flags.keys() - FLAGS.keys():
        like = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, FLAGS, 1))
        raise SettingError(f"train has no argument {name}.{like}")
    count = count_ranks(max(1, dap) if devices is None else devices)
    groups = check_plan(count, dap, zero=zero)
    if workers is not None and not 0 <= workers <= 256:
        raise SettingError(f"The number of workers cannot be {workers}. Give one from 0 to 256.")

    given = steps_of(Path(out)) | (_of_file(Path(config), groups) if config else {})
    for layer in (settings or {}, {FLAGS[name]: x for name, x in flags.items() if x is not None}):
        own = _with_batch_size(located(dict(flattened(layer)), Path()), groups)
        if own.get("train.schedule") not in (None, old := given.get("train.schedule")) and old:
            given = {key: x for key, x in given.items() if not key.startswith("train.decay_")}  # The old schedule's.
        given |= own
    request = _request(given)
    run = request.plan(None, lambda _: Config()).run
    scaler_for(run.loss_scaling)  # It refuses bad ones.
    place, *_ = arithmetic(run.precision, run.backend, device)
    if "batch_size" in given or not Path(out).exists():
        check_batch(run.batch_size, groups, dap)
    on_rank = partial(
        start, Path(data), Path(out), request, dap=dap, zero=zero, workers=workers, accepts=accept_changes
    )
    return launch(on_rank, count, place, on_step)


def _of_file(path: Path, groups: int) -> Table:
    """Checked by itself, so that an error can name it."""
    try:
        given = _with_batch_size(read_toml(path), groups)
        _request({key: x for key, x in given.items() if key != "weights"}).plan(None, lambda _: Config())
    except SettingError as error:
        raise InputError(path, str(error)) from None
    return given


def _whole(name: str, value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**63:
        raise SettingError(f"The {name} cannot be {value!r}. Give a whole number from {least} to 2**63 - 1.")
    return value


def _with_batch_size(given: Table, groups: int) -> Table:
    if "accumulate" in given:
        size = _whole("number to accumulate", given.pop("accumulate"), 1) * groups
        if given.setdefault("batch_size", size) != size:
            raise SettingError(f"So many accumulated make a batch of {size}, not of {given['batch_size']}. Give one.")
    return given


def _request(given: Table) -> Request:
    given = dict(given)
    for name in _NOT_FOR_USERS & {key.partition(".")[0] for key in given}:
        raise SettingError(f"{name} is not a setting. Those of the data are under `dataset`.")
    for name in given:
        if (key := FLAGS.get(name.replace("-", "_"), name)) != name:
            raise SettingError(f"{name} is not a setting. The flag of that name sets {key}: use that.")
    preset, steps = given.pop("preset", None), _whole("steps", given.pop("steps", _STEPS), 0)
    _whole("seed", given.get("seed", 0), 0)
    _whole("batch size", given.get("batch_size", 1), 1)
    if not isinstance(preset, str | Config | None) or not isinstance(given.get("weights", ""), str):
        raise SettingError("The preset and the weights must be names. Put them in quotes.")
    if "weights" in given:
        path = find_weights(given["weights"])
        given |= {"start": str(path), "weights": digest(path)}
    return Request(preset, steps, given)
