"""Dynamic axial parallelism for callers who pass and get whole tensors."""

import inspect
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from foldspeed.errors import SettingError
from foldspeed.model import AlphaFold
from foldspeed.nn import EvoformerBlock, EvoformerStack, Layer, PairBlock, PairStack
from foldspeed.nn.dropout import new_seed
from foldspeed.ops import Shards
from foldspeed.parallel.moves import GroupShards, moved

_TRUNKS = (AlphaFold, EvoformerStack, EvoformerBlock, PairStack, PairBlock)
_BY_ROWS = ("pair", "distogram_logits", "pae_logits", "pae")  # Of AlphaFold's result.


def trunks(module: nn.Module) -> list[nn.Module]:
    """The outermost parts of a module that can work on a shard."""
    if isinstance(module, _TRUNKS):
        return [module]
    return list(dict.fromkeys(trunk for child in module.children() for trunk in trunks(child)))


def shard_layers(module: nn.Module, shards: Shards) -> None:
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.shards = shards


class Border:
    """Splits what goes into a trunk, and gathers what comes out.

    Every rank of the group then works out the same loss, so the gradients inside add up to that many times the true
    one. The mean over ranks that data parallelism takes puts this right; for the inputs, `_enter` does.
    """

    def __init__(self, trunk: nn.Module, shards: GroupShards) -> None:
        self.shards, self.signature, self.checked = shards, inspect.signature(trunk.forward), set[bool]()
        shard_layers(trunk, shards)
        trunk.register_forward_pre_hook(self._before, with_kwargs=True)
        trunk.register_forward_hook(self._after, with_kwargs=True)

    def _before(self, trunk: nn.Module, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
        given = self.signature.bind(*args, **kwargs).arguments
        data, key = given, "seed"
        if "batch" in given:
            data, key = dict(given["batch"]), "dropout_seed"
            given["batch"] = data
        self._check_once(data, trunk.training)
        if trunk.training and data.get(key) is None:
            data[key] = new_seed(next(x.device for x in data.values() if isinstance(x, Tensor)))
            dist.broadcast(data[key], group=self.shards.group, group_src=0)
        for name in ("msa", "pair"):
            if name in given:
                given[name] = self._enter(given[name])
        return (), given

    def _enter(self, whole: Tensor) -> Tensor:
        shards, total = self.shards, whole.shape[-3]
        return moved(whole, lambda x: shards.split(x, -3), lambda grad: shards.joined(grad / shards.size, -3, total))

    def _after(self, _: nn.Module, __: Any, given: dict[str, Any], out: Any) -> Any:
        gather = self.shards.gather
        if isinstance(out, dict):
            return {key: gather(x, 0, x.shape[1]) if key in _BY_ROWS else x for key, x in out.items()}
        if isinstance(out, Tensor):
            return gather(out, -3, out.shape[-2])
        return gather(out[0], -3, given["msa_mask"].shape[-2]), gather(out[1], -3, out[1].shape[-2])

    def _check_once(self, data: dict[str, Any], is_training: bool) -> None:
        """A sampler that gives each rank an example of its own would go unnoticed. Once, as it waits for the GPU."""
        if is_training in self.checked:
            return
        if not self.shards.all_have([x for _, x in sorted(data.items()) if isinstance(x, Tensor)]):
            raise SettingError(
                f"The {self.shards.size} ranks that share an example under dap were given different ones. Choose "
                "examples by the parallel model's `data_rank` and `data_size`, not by the rank."
            )
        self.checked.add(is_training)
