"""An optimizer whose state is shared out among the ranks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from foldspeed.errors import SettingError
from foldspeed.parallel.parts import is_sharded
from foldspeed.parallel.world import current


def shard_optimizer(
    params: Iterable[Tensor] | Iterable[dict[str, Any]], optimizer: type[torch.optim.Optimizer], **settings: Any
) -> torch.optim.Optimizer:
    """`optimizer(params, **settings)`, of whose state each rank holds a share. Every rank calls it.

    Parameters that are whole on every rank are dealt out, and each rank updates its own and sends them to the others.
    Under `parallelize(zero=...)` they are sharded already, and so is the plain optimizer.
    """
    given: list[Any] = [x | {"params": _listed(x["params"])} if isinstance(x, dict) else x for x in params]
    flat = [x for each in given for x in (each["params"] if isinstance(each, dict) else [each])]
    if not flat:
        raise SettingError("There are no parameters to optimize. Give `model.parameters()`.")
    if current().size == 1 or any(map(is_sharded, flat)):
        return optimizer(given, **settings)
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It takes a second to import.

    sharded = ZeroRedundancyOptimizer(given, optimizer, getattr(flat[0], "replicas", None), **settings)
    # It knows only of the settings that it was given, but schedulers read the defaults too.
    sharded.defaults = sharded.optim.defaults
    for group in sharded.param_groups:
        group.update(sharded.defaults | group)
    return sharded


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)
