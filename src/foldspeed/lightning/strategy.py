"""Lightning starts the ranks and runs the loops, and `parallelize` does the rest."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from foldspeed.errors import SettingError
from foldspeed.lightning import limits
from foldspeed.lightning.packages import PACKAGES, joined, package_of
from foldspeed.lightning.precision import FoldspeedPrecision
from foldspeed.lightning.states import PREFIX, States
from foldspeed.optim import LossScaler
from foldspeed.parallel import Parallel, parallelize
from foldspeed.parallel.moves import GroupShards
from foldspeed.parallel.world import current
from foldspeed.parallel.wrapper import check_plan

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object  # `joined` puts that of the Trainer's package behind ours.

_SCALING = tuple(inspect.signature(LossScaler).parameters)
_LAUNCHING = ("start_method", "timeout", "process_group_backend")
_PLUGINS = ("parallel_devices", "cluster_environment", "checkpoint_io")

# On a CPU the Trainer turns 16 into bf16, unless the strategy comes with a plugin of its own package.
_Undecided = type("_Undecided", tuple(pl.plugins.Precision for pl in PACKAGES.values()), {})


class _Root(nn.Module):
    """ZeRO and data parallelism hook `forward`. A step is another method, which may call `forward` many times."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.steps = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class FoldspeedStrategy(DDPStrategy):
    """`parallelize` for a Trainer of `lightning.pytorch` or of `pytorch_lightning`.

    `zero`, `offload`, `dap`, `tp`, `tp_plan` and `find_unused_parameters` are those of `parallelize`. It also takes
    `LossScaler`'s arguments, such as `initial_scale`, and DDPStrategy's `start_method`, `timeout` and
    `process_group_backend`. When a run ends, the module is whole and plain again.
    """

    strategy_name = "foldspeed"
    package: str

    def __init__(
        self,
        zero: int = 0,
        offload: bool = False,
        dap: int = 1,
        tp: int = 1,
        tp_plan: Mapping[str, str] | None = None,
        *,
        find_unused_parameters: bool = True,
        **settings: Any,
    ) -> None:
        if unknown := [name for name in settings if name not in (*_SCALING, *_LAUNCHING, *_PLUGINS)]:
            known = ", ".join(("zero", "offload", "dap", "tp", "tp_plan", *_SCALING, *_LAUNCHING))
            raise SettingError(f"FoldspeedStrategy has no setting {unknown[0]}. It takes: {known}.")
        check_plan(None, dap, tp, zero, offload)
        self.zero, self.offload, self.dap, self.tp, self.tp_plan = zero, offload, dap, tp, dict(tp_plan or {})
        self.find_unused_parameters = find_unused_parameters
        self._scaling = {name: settings.pop(name) for name in _SCALING if name in settings}
        LossScaler(**self._scaling)  # It refuses bad ones.
        self.parallel: Parallel | None = None
        self._states: States | None = None
        # What the Trainer reads before it sets the accelerator.
        self._settings, self._accelerator, self._precision_plugin = settings, None, _Undecided()
        self.parallel_devices, self.cluster_environment, self._checkpoint_io = map(settings.get, _PLUGINS)

    def __setattr__(self, name: str, value: Any) -> None:
        """The Trainer first hands over its accelerator, which shows its package, and then its precision plugin."""
        if name == "accelerator" and not hasattr(self, "package"):
            self.__class__ = joined(type(self), package_of(value), "strategies.DDPStrategy")
            PACKAGES[self.package].strategies.DDPStrategy.__init__(self, **self._settings)
        elif name == "precision_plugin" and value is not None and not isinstance(value, FoldspeedPrecision):
            value = self._precision_for(value)
        super().__setattr__(name, value)

    def _precision_for(self, plugin: Any) -> FoldspeedPrecision:
        # Lightning tells a strategy that has a plugin nothing of its `precision`. The caller has it.
        frame, trainer = inspect.currentframe(), None
        while frame and not hasattr(trainer := frame.f_locals.get("self"), "_precision_flag"):
            frame = frame.f_back
        if not frame or not isinstance(getattr(trainer, "_precision_plugin_flag", None), _Undecided | None):
            raise SettingError(
                f"FoldspeedStrategy takes no plugin {type(plugin).__name__}. Give Trainer(precision=...)."
            )
        assert trainer
        kind = joined(FoldspeedPrecision, self.package, "plugins.Precision")
        return kind(trainer._precision_flag, trainer._parallel_devices[0].type, self._scaling)

    def _configure_launcher(self) -> None:
        check_plan(self.num_nodes * self.num_processes, self.dap, self.tp)
        super()._configure_launcher()

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or ("cpu:gloo,cuda:nccl" if self.root_device.type == "cuda" else "gloo")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Ranks that share an example count as one."""
        share = self.dap * self.tp
        return {"num_replicas": self.num_nodes * self.num_processes // share, "rank": self.global_rank // share}

    def setup(self, trainer: Any) -> None:
        assert self.accelerator and self.model
        self.accelerator.setup(trainer)
        self._may_gather, self._checked, is_fitting = True, set[str](), trainer.state.fn == "fit"
        self._is_set_up = self._is_in_step = False
        if is_fitting:
            limits.check_trainer(trainer, self.zero, self.tp)
            self.model = self._layer_sync.apply(self.model) if self._layer_sync else self.model
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        # With no optimizer only stage 3 saves memory, and in prediction ranks differ in their number of batches.
        zero = self.zero if is_fitting or (self.zero == 3 and trainer.state.fn != "predict") else 0
        plan = {PREFIX + pattern: style for pattern, style in self.tp_plan.items()}
        self.parallel = parallelize(
            _Root(self.model),
            *(self.dap, self.tp, plan, zero, self.offload and zero > 0),
            find_unused_parameters=self.find_unused_parameters,
        )
        self._own = States(self.parallel)
        if timeout := self._settings.get("timeout"):
            for group in self.parallel.groups():
                _set_pg_timeout(timeout, group)
        if zero:
            vars(self.model)["forward"] = update_wrapper(partial(self._forward, self.model.forward), self.model.forward)
            # FSDP2 reads the versions of tensors, which those of inference mode have not.
            trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        if is_fitting:
            self._states = self._own  # The optimizers outlive the run.
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                limits.check_optimizer(optimizer, self._own.names, self.zero, self.tp, self.precision_plugin.precision)
        self.setup_precision_plugin()
        self._is_set_up = True

    def connect(self, model: Any) -> None:
        self._undo()  # After an error it has been left, and now all ranks are here again.
        super().connect(model)

    def on_exception(self, exception: BaseException) -> None:
        """The other ranks may be gone. Then the module keeps its shards, from which all together could still save."""
        if self.parallel and self.world_size > 1 and (self.zero or self.tp > 1):
            self._may_gather = isinstance(exception, SettingError) and not self._is_set_up

    def _undo(self) -> None:
        if parallel := self.parallel:
            self.parallel, own = None, vars(parallel.module.steps)
            if getattr(own.get("forward"), "func", None) == self._forward:
                del own["forward"]
            parallel.undo()

    def teardown(self) -> None:
        if self.parallel and self._may_gather:
            self._undo()
        # Lightning would move the optimizers' state to the host, which ZeRO's tensors do not survive.
        optimizers, self._optimizers = self._optimizers, [] if self.zero else self._optimizers
        super().teardown()
        self._optimizers = optimizers

    def _step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        assert self.parallel
        step = partial(getattr(self.lightning_module, f"{name}_step"), *args, **kwargs)
        if self.tp > 1 and name not in self._checked:
            self._checked.add(name)
            self._check_batch(args[:1])
        with self.precision_plugin.forward_context():
            return step() if name == "training" and self._is_manual() else self._through_parallel(step)

    def _through_parallel(self, function: Callable[[], Any]) -> Any:
        assert self.parallel
        self._is_in_step = True
        try:
            return self.parallel(function)
        finally:
            self._is_in_step = False

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Hooks and the model summary call the module outside its steps, where ZeRO has not gathered its weights."""
        call = partial(forward, *args, **kwargs)
        is_recomputed = torch._C._current_graph_task_id() != -1
        return call() if self._is_in_step or is_recomputed else self._through_parallel(call)

    def _check_batch(self, batch: Any) -> None:
        assert self.parallel
        tensors = [x for x in tree_leaves(batch) if isinstance(x, Tensor)]
        if tensors and not GroupShards(self.parallel.mesh.get_group("tp")).all_have(tensors):
            raise SettingError(
                f"The ranks that share a batch under tp={self.tp} were given different ones. Choose examples, and "
                "their random changes, by `trainer.distributed_sampler_kwargs`, not by the rank."
            )

    def _is_manual(self) -> bool:
        return not getattr(self.lightning_module, "automatic_optimization", True)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.parallel
        self.parallel.follow_freezing()
        return self._step("training", *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("predict", *args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._is_manual() and self.parallel:  # The parallel model has not seen this loss yet.
            closure_loss = self.parallel(closure_loss.clone)
        return super().backward(closure_loss, *args, **kwargs)

    def post_training_step(self) -> None:
        if self._is_manual() and (scaler := getattr(self.precision_plugin, "scaler", None)):
            scaler.update()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.parallel.no_sync() if self.parallel else nullcontext():
            yield

    def _among_examples(self, group: Any) -> Any:
        shares = self.parallel and group is None and self.dap * self.tp > 1
        return self.parallel.mesh.get_group("data") if self.parallel and shares else group

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return super().reduce(tensor, self._among_examples(group), reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(tensor, self._among_examples(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        some, some_not = current().any(bool(decision), not decision)
        return not some_not if all else some

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        current().any(False)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self.parallel:
            return super().lightning_module_state_dict()
        self.parallel.settle()
        return self._own.whole_weights(super().lightning_module_state_dict())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self.parallel:  # A checkpoint is loaded before the module is spread, unless by the Tuner or a callback.
            self.parallel.settle()
            own = self._own.own_weights(checkpoint["state_dict"], super().lightning_module_state_dict())
            checkpoint = {"state_dict": own}
        super().load_model_state_dict(checkpoint, strict)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self._states or not (self.zero or self.tp > 1):
            return super().optimizer_state(optimizer)
        return self._states.whole_state(getattr(optimizer, "optimizer", optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._states
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(self._states.own_state(optimizer, state))


for _pl in PACKAGES.values():
    _pl.strategies.Strategy.register(FoldspeedStrategy)
    _pl.strategies.StrategyRegistry.register("foldspeed", FoldspeedStrategy, FoldspeedStrategy.__doc__, override=True)
