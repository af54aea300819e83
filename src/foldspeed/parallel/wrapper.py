"""`parallelize`, and the module that it gives."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from foldspeed.errors import SettingError
from foldspeed.model import AlphaFold
from foldspeed.parallel import axial, tensor
from foldspeed.parallel.moves import GroupShards, chunk
from foldspeed.parallel.parts import clip_gradients, is_sharded, local
from foldspeed.parallel.store import Piece
from foldspeed.parallel.undoing import Plain
from foldspeed.parallel.world import World, join

if TYPE_CHECKING:
    from foldspeed.parallel.zero import Zero

_BUCKET_BYTES = 2**26


def check_plan(ranks: int | None, dap: int = 1, tp: int = 1, zero: int = 0, offload: bool = False) -> int:
    """-> how many ranks, or groups of them, are data parallel. `ranks` is None while their number is not known."""
    for name, value in (("The number of devices", 1 if ranks is None else ranks), ("dap", dap), ("tp", tp)):
        if not isinstance(value, int) or value < 1:
            raise SettingError(f"{name} cannot be {value!r}. Give a whole number from 1.")
    if zero not in (0, 1, 2, 3):
        raise SettingError(f"There is no ZeRO stage {zero!r}. Choose 0, 1, 2 or 3.")
    if offload and not zero:
        raise SettingError("offload keeps ZeRO's shards on the host. Give zero=1, 2 or 3 with it.")
    if (ranks := ranks or dap * tp) % (dap * tp):
        asked = f"dap {dap}" if tp == 1 else f"tp {tp}" if dap == 1 else f"dap {dap} × tp {tp}"
        divisors = ", ".join(str(x) for x in range(1, ranks + 1) if ranks % x == 0)
        cure = f"Use a multiple of {dap * tp} devices, or make it one of {divisors}."
        raise SettingError(f"The number of devices, {ranks}, is not a multiple of {asked}. {cure}")
    return ranks // (dap * tp)


def parallelize(
    model: nn.Module,
    dap: int = 1,
    tp: int = 1,
    tp_plan: Mapping[str, str] | None = None,
    zero: int = 0,
    offload: bool = False,
    compute_dtype: torch.dtype | None = None,
    *,
    find_unused_parameters: bool = True,
) -> "Parallel":
    """Spread a module over all ranks, each of which calls this with its module on its own device.

    `dap` ranks share the rows of one example's MSA and pair; `tp` ranks share the linear layers that `tp_plan` names,
    by patterns such as "layers.*.up"; the ranks left over take examples of their own. `zero` shards the weights and so
    the optimizer, and `offload` keeps those shards in host memory. `compute_dtype` runs the module under autocast.
    Where every parameter takes a gradient in every step, `find_unused_parameters=False` spares looking for others.

    The module is changed in place and takes rank 0's weights, so make the optimizer afterwards. Callers pass and get
    whole tensors, and after `backward` the gradients are the mean over examples. If torch.distributed has not been
    started, this starts it from the variables of torchrun or SLURM.
    """
    is_wrapped = any(
        isinstance(x, Parallel | DistributedDataParallel) or hasattr(x, "reshard") for x in model.modules()
    )
    if is_wrapped or any(hasattr(x, "chunked_over") for x in model.parameters()):
        raise SettingError("This module is parallel already. Give the plain one, and the whole plan in one call.")
    devices = {x.device for x in model.parameters()}
    if len(devices) != 1 or (device := next(iter(devices))).type == "meta":
        where = ", ".join(sorted(map(str, devices))) or "no device"
        raise SettingError(f"The module has parameters on {where}. Put all of them on this rank's own device.")
    check_plan(None, dap, tp, zero, offload)
    if compute_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise SettingError(f"compute_dtype cannot be {compute_dtype!r}. Give torch.bfloat16, torch.float16 or None.")
    world = join(device)
    check_plan(world.size, dap, tp, zero)
    if dap > 1 and not axial.trunks(model):
        raise SettingError(f"dap splits foldspeed's Evoformer, and {type(model).__name__} has none. Use tp or zero.")
    if tp > 1 and not tp_plan:
        raise SettingError('tp needs a tp_plan, such as {"layers.*.up": "column", "layers.*.down": "row"}.')
    styles = tensor.resolve(model, tp_plan or {}, tp)
    outline = [(name, x.shape, x.dtype, x.requires_grad) for name, x in _tensors(model).items()]
    for rank, theirs in enumerate(everyone := world.gather((dap, tp, styles, zero, offload, outline))):
        if theirs != everyone[0]:
            raise SettingError(f"Rank {rank} has another module or plan than rank 0. Give all ranks the same.")
    return Parallel(model, world, device, dap, tp, styles, zero, offload, compute_dtype, find_unused_parameters)


class Parallel(nn.Module):
    """A module over many ranks. Attributes that it lacks are those of `module`.

    `mesh` has the axes data, dap and tp. Ranks with one `data_rank`, of `data_size`, must be given the same examples.
    """

    def __init__(
        self,
        module: nn.Module,
        world: World,
        device: torch.device,
        dap: int,
        tp: int,
        styles: Mapping[str, str],
        zero: int,
        offload: bool,
        compute_dtype: torch.dtype | None,
        find_unused_parameters: bool,
    ) -> None:
        super().__init__()
        self.module, self.world, self.compute_dtype, self.training = module, world, compute_dtype, module.training
        self.data_rank, self.data_size, self.rank_device = world.rank // (dap * tp), world.size // (dap * tp), device
        sizes = {"data": self.data_size, "dap": dap, "tp": tp}
        self.mesh = dist.init_device_mesh(device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        # The ranks that hold the same weights, or shards of the same.
        replicas = self.mesh["data", "dap"]._flatten("replica")
        self._replicas, self._tp = GroupShards(replicas.get_group()), GroupShards(self.mesh.get_group("tp"))

        _broadcast(_tensors(module).values(), dist.group.WORLD)
        self._plain, self._finds_unused = Plain(module), find_unused_parameters
        if dap * tp > 1:  # Ranks that share an example need the same dropout.
            set_random_state(world.gather(random_state(device))[self.data_rank * dap * tp], device)
        for trunk in axial.trunks(module) if dap > 1 else ():
            axial.Border(trunk, GroupShards(self.mesh.get_group("dap")))
        self._splits = tensor.split_layers(module, styles, self._tp) if tp > 1 else {}

        self._zero: Zero | None = None
        self._reducer: list[DistributedDataParallel] = []  # In a list, so that it is no submodule.
        if zero:
            from foldspeed.parallel import zero as sharding  # FSDP2 takes seconds to import.

            self._zero = sharding.Zero(module, replicas, zero, offload)
            for trunk in axial.trunks(module):
                if isinstance(trunk, AlphaFold):
                    trunk.register_forward_pre_hook(partial(_check_passes, world), with_kwargs=True)
        self._plain.seal(module)
        self._trained = [(x, x.requires_grad) for x in module.parameters()]
        self._start_reducing()
        for name, x in module.named_parameters() if tp > 1 else ():  # For `shard_optimizer` and `gradient_norm`.
            vars(x).update(replicas=self._replicas.group, chunked_over=self._tp.group if name in self._splits else None)

    def _start_reducing(self) -> None:
        self._reducer.clear()
        if not self._zero and self._replicas.size > 1 and any(is_trained for _, is_trained in self._trained):
            # `forward` sees to the buffers. torch 2.13 has a new name for leaving them.
            is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            settings: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
            settings |= {"find_unused_parameters": self._finds_unused, "init_sync": False}
            self._reducer.append(DistributedDataParallel(self.module, process_group=self._replicas.group, **settings))

    def follow_freezing(self) -> None:
        """Call it between steps, after `requires_grad` has changed. A thawed gradient would not be reduced."""
        if any(x.requires_grad != before for x, before in self._trained):
            if self._zero:
                raise SettingError("Under ZeRO, parameters cannot be frozen or thawed once it has begun. Use zero=0.")
            self._trained = [(x, x.requires_grad) for x, _ in self._trained]
            self._start_reducing()

    def undo(self) -> nn.Module:
        """-> the plain module, with the parameters that it had at first and the weights that it has now.

        Every rank calls it.
        """
        self.settle()
        shared = [(name, x) for name, x in self.module.named_parameters() if is_sharded(x) or name in self._splits]
        self._reducer.clear()
        self._plain.restore({name: self.whole(name, x).to(self.rank_device) for name, x in shared})
        self._zero = None
        return self.module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kind, is_half = self.rank_device.type, self.compute_dtype in (torch.bfloat16, torch.float16)
        # Autocast's cache would keep a copy of every weight that ZeRO has let go of.
        with torch.autocast(kind, self.compute_dtype, cache_enabled=False) if is_half else nullcontext():
            out = (self._reducer[0] if self._reducer else self.module)(*args, **kwargs)
        if not torch.is_grad_enabled():
            self.settle()
        elif self.module.training:
            _broadcast(self.module.buffers(), self._replicas.group)
        return out

    def groups(self) -> list[Any]:
        return [*self.mesh.get_all_groups(), self._replicas.group]

    def no_sync(self) -> AbstractContextManager[Any]:
        """For the forward and backward of all but the last example of a step, whose backward then reduces for all."""
        return self._zero.no_sync() if self._zero else self._reducer[0].no_sync() if self._reducer else nullcontext()

    def settle(self) -> None:
        """Let go of weights that ZeRO has gathered."""
        if self._zero:
            self._zero.reshard()

    def piece(self, name: str, x: Tensor) -> Piece:
        """What this rank holds of a tensor that is laid out as the parameter of that name is."""
        shape, start = list(x.shape), [0] * x.ndim
        if is_sharded(x):
            start[0] = chunk(shape[0], self._replicas.rank, self._replicas.size)[0]
        if name in self._splits:
            axis, total = self._splits[name]
            shape[axis] = total
            start[axis] += chunk(total, self._tp.rank, self._tp.size)[0]
        return Piece(local(x), tuple(shape), tuple(start))

    def is_split(self, name: str) -> bool:
        return name in self._splits

    def whole(self, name: str, x: Tensor, rows: int | None = None) -> Tensor:
        """All of such a tensor, on the host. `rows` is the first length of one that is given as ZeRO's bare shard."""
        rows, x = len(x) if is_sharded(x) else rows, local(x)
        if rows is not None:
            x = self._replicas.joined(x.to(self.rank_device), 0, rows)
        if name in self._splits:
            x = self._tp.joined(x.to(self.rank_device), *self._splits[name])
        return x.to("cpu", copy=True)

    def laid_out(self, name: str, x: Tensor, whole: Tensor) -> Tensor:
        """This rank's part of a whole tensor, in the layout of `x`, which is the parameter of that name."""
        out = torch.empty_like(x, dtype=whole.dtype)
        if (piece := self.piece(name, out)).shape != whole.shape:
            raise SettingError(f"{name} has shape {list(piece.shape)}, but is given {list(whole.shape)} to load.")
        piece.take_from(whole)
        return out

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As torch's, with the norm of the whole model's gradient."""
        return clip_grad_norm_(self, max_norm, norm_type)


def _check_passes(world: World, _: nn.Module, args: Any, kwargs: Any) -> None:
    """FSDP2 gathers and prefetches in the order of the calls, so ranks that differ in those would hang."""
    if len(set(passes := world.gather(len((args[0] if args else kwargs["batch"])["msa_feat"])))) > 1:
        cure = "Give all the same `recycles` in `load_example`, or use zero=0."
        raise SettingError(f"Under ZeRO all ranks must make as many passes, but they have {passes}. {cure}")


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, Parallel):
        model.settle()
    return model.module if isinstance(model, Parallel | DistributedDataParallel) else model


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Copies on the host of the whole tensors, under the names that the plain module has. Every rank calls it."""
    whole = model.whole if isinstance(model, Parallel) else lambda _, x: x.to("cpu", copy=True)
    return {name: whole(name, x) if isinstance(x, Tensor) else x for name, x in unwrapped(model).state_dict().items()}


def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip a model's gradient by its norm over all ranks, and give that norm. torch's sees only this rank's part."""
    return clip_gradients(unwrapped(model).parameters(), max_norm, norm_type)


def random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda" and len(state) > 1:
        torch.cuda.set_rng_state(state[1], device)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _broadcast(tensors: Iterable[Tensor], group: Any) -> None:
    """From the group's first rank, without telling autograd: a batch norm has saved its buffers for backward."""
    if group.size() > 1 and (data := [x.data for x in tensors]):
        dist._broadcast_coalesced(group, data, _BUCKET_BYTES, 0)
