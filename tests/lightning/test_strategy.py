"""The strategy on real ranks, against a plain Trainer on one device."""

import copy
import pickle
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities import grad_norm
from torch.testing import assert_close
from torch.utils.data import DataLoader

import foldspeed as fs
from foldspeed.lightning import FoldspeedPrecision, FoldspeedStrategy
from foldspeed.parallel.parts import local
from tests.support.ranks import on_ranks
from tests.support.trainers import PLAN, Classifier, Steps, layers, loader, points, trainer

pytestmark = pytest.mark.ci

ADAM = partial(fs.HybridAdam, lr=0.01)
TP = {"tp": 2, "tp_plan": PLAN}
PLANS = [{}, {"zero": 1}, {"zero": 3, "offload": True}, TP]
OPTIMIZERS = [name for name, x in vars(torch.optim).items() if isinstance(x, type) and name != "Optimizer"]


class Old(Steps, pl.LightningModule):
    def configure_sharded_model(self):
        self.build()

    def forward(self, x):
        out = super().forward(x)
        self.seen.append((out.dtype, self.trainer.precision_plugin.scaler.get_scale()))
        return out


class OfTheOtherPackage(Steps, pytorch_lightning.LightningModule):
    def configure_model(self):
        self.build()


def learns_in_float16(scheduled, zero):
    model, own = (
        Old(ADAM, scheduled),
        trainer({"initial_scale": 32, "zero": zero}, precision=16),
    )
    own.fit(model, DataLoader(points(512), 8), DataLoader(points(64, 1), 8))
    found = dict(own.callback_metrics) | own.test(model, DataLoader(points(64, 2), 8), verbose=False)[0]
    assert all(found[f"{name}_accuracy"] > 0.7 for name in ("train", "val", "test")), found
    assert model.seen[0] == (torch.float16, 32) and {dtype for dtype, _ in model.seen} == {torch.float16}
    assert own.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.98 ** (32 * scheduled))


def predicts_what_the_live_model_does(plan, kind=Classifier):
    package = pl if kind is Classifier else pytorch_lightning
    model, own, data = kind(), trainer(plan, package), points(5)
    assert isinstance(own.strategy, FoldspeedStrategy) and isinstance(own.strategy, package.strategies.ParallelStrategy)
    assert isinstance(own.strategy.precision_plugin, FoldspeedPrecision)
    own.fit(model, loader(own))
    place = own.distributed_sampler_kwargs
    found = torch.cat(own.predict(model, DataLoader(data)))  # The ranks differ in their number of batches.
    assert_close(found, model(data.tensors[0][place["rank"] :: place["num_replicas"]]))
    assert not torch.equal(model.layers[0].weight, layers()[0].weight)
    assert type(model.layers[0]) is torch.nn.Linear and not any(x._forward_hooks for x in model.modules())
    pickle.dumps(model.layers)


def the_best_checkpoint_is_the_live_model(folder, plan):
    best = ModelCheckpoint(folder, monitor="val_loss", save_last=True)
    model, own = Classifier(fs.HybridAdam), trainer(plan, callbacks=[best], enable_checkpointing=True, max_epochs=2)
    own.fit(model, loader(own), loader(own, seed=1))
    assert "epoch=1" in best.best_model_path

    def tested(own, model, **settings):  # All ranks take all the data, so that sums are taken in one order.
        own._accelerator_connector.use_distributed_sampler = False
        return own.test(model, DataLoader(points(8, 2), 8), verbose=False, **settings)

    live = tested(own, model)
    assert tested(own, model, ckpt_path="best") == live
    assert tested(trainer(plan), Classifier(), ckpt_path=best.best_model_path) == live
    alone = tested(trainer(), Classifier(), ckpt_path=best.best_model_path)
    assert alone == ([pytest.approx(live[0])] if "tp" in plan else live)
    own.save_checkpoint(folder / "one.ckpt")
    for path in (folder / "one.ckpt", best.best_model_path):
        assert_close(dict(torch.load(path)["state_dict"]), dict(model.state_dict()), rtol=0, atol=0)


def resumes_under_another_plan(folder, first, second, optimizer=ADAM):
    expected, plain = Classifier(optimizer, True), trainer(max_epochs=2)
    plain.fit(expected, loader(plain))
    (own := trainer(first)).fit(Classifier(optimizer, True), loader(own))
    own.save_checkpoint(folder / "half.ckpt")
    own = trainer(second, max_epochs=2)
    own.fit(model := Classifier(optimizer, True), loader(own), ckpt_path=folder / "half.ckpt")
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)


class Overflowing(Classifier):
    def on_after_backward(self):
        self.seen.append((self.trainer.precision_plugin.scaler.get_scale(), local(self.layers[6].weight).clone()))
        if self.global_step == 1 and self.global_rank == 1:
            local(self.layers[0].bias.grad)[0] = torch.inf


def an_overflow_stops_all_and_the_scale_is_saved(folder, plan):
    (own := trainer(plan | {"initial_scale": 32}, precision=16)).fit(model := Overflowing(), loader(own, 16))
    scales, weights = zip(*model.seen, strict=True)
    assert scales == (32, 32, 16, 16)
    assert [torch.equal(*weights[i : i + 2]) for i in range(3)] == [False, True, False]
    own.save_checkpoint(folder / "scaled.ckpt")
    own = trainer(plan, precision=16, max_epochs=2)
    own.fit(model := Overflowing(), loader(own, 16), ckpt_path=folder / "scaled.ckpt")
    assert model.seen[0][0] == 16


class OwnBackward(Classifier):
    def backward(self, loss):
        (3 * loss).backward()


class LogsTheNorm(Classifier):
    def on_before_optimizer_step(self, _):
        self.log_dict(grad_norm(self, 2))
        by_hand = sum(x.grad.pow(2).sum() for x in self.parameters())
        self.seen.append({"by hand": by_hand, **self.trainer.callback_metrics})


class OwnClipping(Classifier):
    def configure_gradient_clipping(self, *_, **__):
        self.seen.append(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3).item())


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batch, _):
        for factor in (1, 2):
            self.manual_backward(factor * self.score(batch, "train"))
        self.clip_gradients(self.optimizers(), 0.5)
        self.optimizers().step()
        self.optimizers().zero_grad()


class Thawing(Classifier):
    def on_fit_start(self):
        self.layers[0].requires_grad_(False)

    def on_train_batch_start(self, _, number):
        self.layers[0].requires_grad_(number > 2)


def same_as_plain(plans, make=Classifier, atol=1e-5, **settings):
    """-> the modules. The plain one is first."""
    models = []
    for plan in (None, *plans):
        own = trainer(plan, **copy.deepcopy(settings))
        own.fit(model := make(), loader(own), loader(own, 4))
        models.append(model)
        assert_close(model.state_dict(), models[0].state_dict(), rtol=0, atol=atol, msg=lambda x: f"{plan}: {x}")  # noqa: B023
    assert not torch.allclose(models[0].layers[0].weight.float(), layers()[0].weight, rtol=0, atol=10 * atol)
    return models


def formerly_refused_settings_work(plans):
    unclipped = same_as_plain([])[0].layers[0].weight
    for algorithm, value in (("norm", 0.3), ("value", 0.02)):
        clipped = same_as_plain(plans, gradient_clip_val=value, gradient_clip_algorithm=algorithm)[0]
        assert not torch.allclose(clipped.layers[0].weight, unclipped, atol=1e-3)
    changing = [GradientAccumulationScheduler({0: 4, 1: 1, 2: 2})]
    same_as_plain(plans, callbacks=changing, max_epochs=3, val_check_interval=3)
    same_as_plain(plans, OwnBackward)
    for kind, settings in ((LogsTheNorm, {"gradient_clip_val": 0.3}), (OwnClipping, {})):
        plain, *others = same_as_plain(plans, kind, **settings)
        assert len(plain.seen) == 6
        for model in others:
            assert_close(model.seen, plain.seen, rtol=1e-4, atol=0)


def other_precisions_and_loops_work():
    for algorithm, value in (("norm", 0.3), ("value", 0.02)):
        settings = {"gradient_clip_val": value, "gradient_clip_algorithm": algorithm}
        for optimizer in (partial(torch.optim.Adam, fused=True), fs.CPUAdam):
            make = partial(Classifier, partial(optimizer, lr=0.1, eps=0.1))
            own = trainer({"zero": 2, "initial_scale": 64}, precision=16, **settings)
            own.fit(model := make(), loader(own))
            assert_close(model.state_dict(), same_as_plain([], make, **settings)[0].state_dict(), rtol=0, atol=2e-4)
    for precision, dtype in (("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16)):
        models = [Classifier(ADAM) for _ in range(2)]
        for plan, model in zip((None, {"zero": 3}), models, strict=True):  # On the same data, all round alike.
            trainer(plan, precision=precision, use_distributed_sampler=False).fit(model, DataLoader(points(24), 4))
        assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=1e-6)
        assert models[1].layers[0].weight.dtype == dtype
    same_as_plain([{"zero": 3}], precision=64, atol=1e-12)
    same_as_plain([{}, TP], Manual)
    same_as_plain([{}], Thawing)


def any_optimizer_works(folder, name):
    if name == "SparseAdam":  # The classifier has no sparse gradients.
        return
    settings = {"lr": 0.01, "eps": 1e-3} if "eps" in getattr(torch.optim, name)([torch.ones(2, 2)]).defaults else {}
    settings = {"LBFGS": {"max_iter": 2, "lr": 0.1}, "Adafactor": {}, "Muon": {"lr": 0.1}, "SGD": {"lr": 0.1}}.get(
        name, settings
    )

    def optimizer(parameters):
        return getattr(torch.optim, name)([x for x in parameters if x.ndim == 2 or name != "Muon"], **settings)

    shards = name not in ("LBFGS", "Adafactor", "Muon", "Rprop")
    # Muon rounds to bfloat16 and magnifies what is small, so in float32 the order of a sum moves a weight by 0.03.
    precision = 64 if name == "Muon" else 32
    same_as_plain([{}, {"zero": 3}, TP] if shards else [{}], partial(Classifier, optimizer), precision=precision)
    if shards:
        resumes_under_another_plan(folder, {"zero": 2}, {"zero": 3}, optimizer)
    else:
        refused(rf"{name} needs whole parameters, which zero=1", {"zero": 1}, Classifier(optimizer))


def refused(message, plan, model, **settings):
    with pytest.raises(fs.SettingError, match=message):
        (own := trainer(plan, **settings)).fit(model, loader(own))


def what_cannot_work_is_named():
    refused("automatic_optimization", {"zero": 1}, Manual())
    refused("frozen or thawed", {"zero": 1}, Thawing())
    refused("StochasticWeightAveraging", {"zero": 1}, Classifier(), callbacks=[StochasticWeightAveraging(0.1)])
    refused("precision=16 cannot", {}, Classifier(torch.optim.LBFGS), precision=16)
    refused("parameters that the module has not", {}, Classifier(lambda _: torch.optim.SGD(layers().parameters())))
    refused("Evoformer", {"dap": 2}, Classifier())
    with pytest.raises(fs.SettingError, match="different ones"):
        own = trainer(TP, use_distributed_sampler=False, num_sanity_val_steps=1)
        own.fit(Classifier(), DataLoader(points(4, dist.get_rank())), DataLoader(points(4)))


class Failing(Classifier):
    def on_train_end(self):
        raise ZeroDivisionError


def an_error_loses_no_weights(folder, plan):
    expected = same_as_plain([])[0].state_dict()
    with pytest.raises(ZeroDivisionError):
        (own := trainer(plan)).fit(model := Failing(), loader(own))
    own.save_checkpoint(folder / "failed.ckpt")
    assert_close(torch.load(folder / "failed.ckpt")["state_dict"], expected)
    with pytest.raises(fs.SettingError, match="parallel already"):
        fs.parallelize(model)
    own.test(model, loader(own), verbose=False)
    assert_close(model.state_dict(), expected)


class Summarised(Classifier):
    def configure_model(self):
        self.build()
        self.example_input_array = torch.ones(1, 32)

    def on_train_epoch_end(self):
        with torch.no_grad():
            self.seen.append(self(self.example_input_array))


def other_settings_work():
    plain, model = same_as_plain([{"zero": 3, "timeout": timedelta(minutes=5)}], Summarised, enable_model_summary=True)
    assert_close(model.seen, plain.seen)
    assert "forward" not in vars(model)
    own = trainer({"initial_scale": 64}, precision=16, gradient_clip_val=-1)  # Lightning takes that for none.
    own.fit(model := Classifier(), loader(own))
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


def test_on_two_ranks(tmp_path):
    on_ranks(
        2,
        partial(learns_in_float16, False, 0),
        partial(learns_in_float16, True, 3),
        *(partial(predicts_what_the_live_model_does, plan) for plan in ("foldspeed", {"zero": 3}, TP)),
        partial(predicts_what_the_live_model_does, "foldspeed", OfTheOtherPackage),
        partial(predicts_what_the_live_model_does, {"zero": 2}, OfTheOtherPackage),
        *(partial(the_best_checkpoint_is_the_live_model, tmp_path / str(i), plan) for i, plan in enumerate(PLANS)),
        *(
            partial(resumes_under_another_plan, tmp_path, *x)
            for x in ((TP, {"zero": 3}), ({"zero": 1}, TP), (TP, None))
        ),
        *(partial(an_overflow_stops_all_and_the_scale_is_saved, tmp_path, plan) for plan in ({}, {"zero": 3})),
        partial(formerly_refused_settings_work, PLANS),
        other_precisions_and_loops_work,
        other_settings_work,
        *(partial(an_error_loses_no_weights, tmp_path, plan) for plan in ({"zero": 3}, TP)),
        *(partial(any_optimizer_works, tmp_path, name) for name in ("RMSprop", "LBFGS")),
        what_cannot_work_is_named,
    )


@pytest.mark.slow
def test_every_optimizer_of_torch(tmp_path):
    assert len(OPTIMIZERS) > 12
    on_ranks(2, *(partial(any_optimizer_works, tmp_path, name) for name in OPTIMIZERS))


@pytest.mark.slow
def test_zero_and_tensor_parallelism_together(tmp_path):
    plan = TP | {"zero": 2}
    on_ranks(
        4, partial(formerly_refused_settings_work, [plan]), partial(resumes_under_another_plan, tmp_path, plan, plan)
    )


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ({"zero": 4}, {}, "no ZeRO stage 4"),
        ({"offload": True}, {}, "Give zero=1"),
        ({"placement_policy": "cpu"}, {}, "no setting placement_policy"),
        ({"hysteresis": 0}, {}, "hysteresis cannot be 0"),
        ({"dap": 2}, {"devices": 3}, "not a multiple of dap 2"),
        ({"initial_scale": 32}, {"precision": "bf16-mixed"}, "initial_scale is for precision=16"),
        ({}, {"precision": "16-true"}, "no precision='16-true'"),
        (None, {"plugins": [pl.plugins.DoublePrecision()]}, "no plugin DoublePrecision"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(strategy, settings, message):
    with pytest.raises(fs.SettingError, match=message):
        trainer(strategy="foldspeed" if strategy is None else FoldspeedStrategy(**strategy), **settings)


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
def test_a_trainer_knows_its_precision_and_can_be_pickled(package):
    own = pickle.loads(
        pickle.dumps(trainer(None, package, strategy=FoldspeedStrategy(2, initial_scale=8), precision=16))
    )
    assert (own.precision, own.strategy.zero, own.precision_plugin.scaler.get_scale()) == ("16-mixed", 2, 8)
    assert isinstance(own.strategy, package.strategies.DDPStrategy)


def test_without_lightning_the_error_says_what_to_install():
    code = "import sys, foldspeed as fs; sys.modules.update(lightning=None, pytorch_lightning=None); fs.lightning"
    assert (
        "pip install lightning" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


SPAWNING = """
import torch
from tests.support.trainers import *
if __name__ == "__main__":
    model, strategy = Classifier(torch.optim.Adam), FoldspeedStrategy(zero=3, start_method="spawn")
    model.build()
    trainer(strategy=strategy, devices=2).fit(model, DataLoader(points(8), 2))
    assert not torch.equal(model.layers[0].weight, layers()[0].weight)
"""


@pytest.mark.slow
def test_spawned_ranks_hand_back_whole_weights(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SPAWNING)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    subprocess.run([sys.executable, script], check=True, timeout=300)
