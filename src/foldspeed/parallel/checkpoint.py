"""Saving a model with its optimizer under one plan, and loading it under any other."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foldspeed.errors import InputError, SettingError
from foldspeed.files import AnyPath
from foldspeed.parallel import store
from foldspeed.parallel.parts import is_sharded
from foldspeed.parallel.store import Piece
from foldspeed.parallel.world import current
from foldspeed.parallel.wrapper import Parallel, random_state, set_random_state, unwrapped


def save_checkpoint(
    dir: AnyPath,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    average: Mapping[str, Tensor] | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    extra: Any = None,
) -> Path:
    """Add a save to `dir`, which keeps the last two, and give its path. Every rank calls it, and writes its share.

    `average` has tensors like the parameters, by their names in the plain module. `extra` is for such things as the
    position in the data: rank 0's numbers, text, lists, dictionaries and small tensors. The random state of torch,
    NumPy and Python is saved too.
    """
    world, state = current(), unwrapped(model).state_dict()
    pieces = _pieces(model, "weights", state) | _averaged(model, average or {})
    values = {"extra": extra, "scheduler": scheduler and scheduler.state_dict()}
    values["scaler"] = scaler and scaler.state_dict()
    values["module"] = {name: x for name, x in state.items() if not isinstance(x, Tensor)}
    own: dict[str, Any] = {}

    def collect() -> dict[str, Any]:
        if optimizer is not None:
            values["groups"] = _groups(model, optimizer)
            for name, x, _ in _held(model, optimizer):
                for key, value in _inner(optimizer).state.get(x, {}).items():
                    if isinstance(value, Tensor) and value.shape == x.shape and key != "step":
                        pieces[f"optimizer/{key}/{name}"] = _piece(model, name, value)
                    elif isinstance(value, Tensor) and value.ndim and _is_divided(model, name, x):
                        raise SettingError(f"The optimizer's {key} is not laid out as {name} is, and cannot be saved.")
                    else:
                        own.setdefault(name, {})[key] = value
        return {"encoded": _encoded(values), "state": {name: _encoded(x) for name, x in own.items()}}

    everyone = world.each(collect)
    generators = {_data_rank(model): _encoded(_generators(model))}
    stored = {
        "values": everyone[0]["encoded"],
        "state": {name: x for each in everyone for name, x in each["state"].items()},
        "random": {str(rank): x for each in reversed(world.gather(generators)) for rank, x in each.items()},
    }
    return store.write(Path(dir), pieces, stored, world)


@torch.no_grad()
def load_checkpoint(
    dir: AnyPath,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    average: Mapping[str, Tensor] | None = None,
    scheduler: Any = None,
    scaler: Any = None,
) -> Any:
    """Load the last whole save in `dir`, in place, and give its `extra`. Every rank calls it.

    The number of ranks and the plan may differ from those that saved. A data rank that was not there then keeps its
    random state. If anything does not fit, nothing has been changed.
    """
    if (save := store.newest(Path(dir), current())) is None:
        raise InputError(dir, "There is no checkpoint here. Give the folder that `save_checkpoint` was given.")
    if "values" not in save.values:
        raise InputError(dir, "This is the checkpoint of `foldspeed train`. Resume with that, or load its weights.")
    values, state = _decoded(save.values["values"]), unwrapped(model).state_dict()
    pieces = _pieces(model, "weights", state)
    save.expect(pieces, "weights/")
    if average is not None:
        save.expect(averaged := _averaged(model, average), "average/")
        pieces |= averaged
    helpers = {name: x for name, x in (("scheduler", scheduler), ("scaler", scaler)) if x is not None}
    for name in helpers:
        if values.get(name) is None:
            raise InputError(save.path, f"It was saved without a {name}. Load it without one.")

    states: dict[Tensor, dict[str, Any]] = {}
    if optimizer is not None:
        if "groups" not in values:
            raise InputError(save.path, "It was saved without an optimizer. Load it without one.")
        saved, ours = ([(x["kind"], x["params"]) for x in y] for y in (values["groups"], _groups(model, optimizer)))
        if saved != ours:
            cure = f"Make the {values['groups'][0]['kind']} as it was made then, or load without it."
            raise InputError(save.path, f"Its optimizer is of another kind, or has other groups of parameters. {cure}")
        keys: dict[str, list[str]] = {}
        for _, key, name in (each.split("/", 2) for each in save.shapes("optimizer/")):
            keys.setdefault(name, []).append(key)
        for name, x, group in _held(model, optimizer):
            states[x] = _decoded(save.values["state"].get(name, {"dict": []}))
            home = getattr(_inner(optimizer), "home", lambda x: x.device)(x)  # HybridAdam's may be the host.
            for key, value in states[x].items():
                if isinstance(value, Tensor) and (key != "step" or group.get("fused") or group.get("capturable")):
                    states[x][key] = value.to(x.device)
            for key in keys.get(name, ()):
                states[x][key] = torch.zeros_like(x, dtype=save.dtype(stored := f"optimizer/{key}/{name}"), device=home)
                pieces[stored] = _piece(model, name, states[x][key])

    save.read(pieces)
    if values["module"]:
        unwrapped(model).load_state_dict(values["module"], strict=False)
    if optimizer is not None:
        _inner(optimizer).state.clear()
        _inner(optimizer).state.update({x: own for x, own in states.items() if own})
        for groups in (optimizer.param_groups, _inner(optimizer).param_groups):
            for group, before in zip(groups, values["groups"], strict=True):
                group.update(before["settings"])
    for name, helper in helpers.items():
        helper.load_state_dict(values[name])
    if generators := save.values["random"].get(str(_data_rank(model))):
        _set_generators(model, *_decoded(generators))
    return values["extra"]


def _piece(model: nn.Module, name: str, x: Tensor) -> Piece:
    if isinstance(model, Parallel):
        return model.piece(name, x)
    if is_sharded(x):
        raise SettingError(f"{name} is sharded. Give the module that `parallelize` returned.")
    return Piece.whole(x)


def _pieces(model: nn.Module, kind: str, tensors: Mapping[str, Any]) -> dict[str, Piece]:
    return {f"{kind}/{name}": _piece(model, name, x) for name, x in tensors.items() if isinstance(x, Tensor)}


def _averaged(model: nn.Module, average: Mapping[str, Tensor]) -> dict[str, Piece]:
    state = unwrapped(model).state_dict()
    for name, x in average.items():
        if name not in state or (x.shape, is_sharded(x)) != (state[name].shape, is_sharded(state[name])):
            cure = "Start it from `x.detach().clone()` for each of `model.module.named_parameters()`."
            raise SettingError(f"The average's {name} is not laid out as a parameter of that name is. {cure}")
    return _pieces(model, "average", average)


def _is_divided(model: nn.Module, name: str, x: Tensor) -> bool:
    return is_sharded(x) or (isinstance(model, Parallel) and model.is_split(name))


def _inner(optimizer: Any) -> torch.optim.Optimizer:
    """That of `shard_optimizer` keeps this rank's state in another."""
    return getattr(optimizer, "optim", optimizer)


def _names(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {x: name for name, x in unwrapped(model).named_parameters()}
    if any(x not in names for group in optimizer.param_groups for x in group["params"]):
        raise SettingError("The optimizer has parameters that the model has not. Make it after `parallelize`.")
    return names


def _held(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    names = _names(model, optimizer)
    return ((names[x], x, group) for group in _inner(optimizer).param_groups for x in group["params"])


def _groups(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    names, of_the_run = _names(model, optimizer), ("params", "param_names", "fused", "foreach", "capturable")
    return [
        {
            "kind": type(_inner(optimizer)).__name__,
            "params": sorted(names[x] for x in group["params"]),
            "settings": {key: value for key, value in group.items() if key not in of_the_run},
        }
        for group in optimizer.param_groups
    ]


def _data_rank(model: nn.Module) -> int:
    return model.data_rank if isinstance(model, Parallel) else current().rank


def _device(model: nn.Module) -> torch.device:
    return model.rank_device if isinstance(model, Parallel) else next(model.parameters(), torch.empty(0)).device


def _generators(model: nn.Module) -> tuple[Any, ...]:
    kind, key, *rest = np.random.get_state()
    return random_state(_device(model)), (kind, np.asarray(key).tolist(), *rest), random.getstate()


def _set_generators(model: nn.Module, of_torch: list[Tensor], of_numpy: Any, of_python: Any) -> None:
    set_random_state(of_torch, _device(model))
    np.random.set_state(of_numpy)
    random.setstate(of_python)


def _encoded(value: Any) -> Any:
    """As JSON, which by itself would lose tuples, tensors and keys that are not text."""
    if isinstance(value, np.generic):
        return _encoded(value.item())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        whole = value.full_tensor() if is_sharded(value) else value  # type: ignore[attr-defined]
        return {"tensor": [str(whole.dtype).removeprefix("torch."), list(whole.shape), whole.flatten().tolist()]}
    if isinstance(value, Mapping):
        return {"counter" if isinstance(value, Counter) else "dict": [[*map(_encoded, x)] for x in value.items()]}
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [*map(_encoded, value)]}
    raise SettingError(f"A checkpoint cannot hold a {type(value).__name__}. Give numbers, text, lists or tensors.")


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return torch.tensor(content[2], dtype=getattr(torch, content[0]), device="cpu").view(content[1])
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_decoded, content))
    return (Counter if kind == "counter" else dict)({_decoded(key): _decoded(x) for key, x in content})
