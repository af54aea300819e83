import json
import random
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.parallel import checkpoint, store
from tests.support.models import ASSETS
from tests.support.ranks import PLAN, Awkward, learn, on_ranks

PLANS = ({}, {"zero": 3}, {"tp": 2, "tp_plan": PLAN}, {"tp": 2, "tp_plan": PLAN, "zero": 1})


class Run:
    def __init__(self, seed, plan=None):
        self.model = Awkward(seed) if plan is None else fs.parallelize(Awkward(seed), **plan)
        self.named = dict((self.model if plan is None else self.model.module).named_parameters())
        groups = [{"params": [x for x in self.named.values() if (x.ndim > 1) == wide]} for wide in (False, True)]
        make = torch.optim.AdamW if plan is None else partial(fs.shard_optimizer, optimizer=torch.optim.AdamW)
        self.optimizer = make([groups[0] | {"weight_decay": 0}, groups[1]], lr=0.05)
        self.more = {"scheduler": torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)}
        self.more["average"] = {name: x.detach().clone() for name, x in self.named.items()}

    def learn(self, steps):
        @torch.no_grad()
        def after_step():
            self.more["scheduler"].step()
            for name, x in self.more["average"].items():
                x.lerp_(self.named[name], 0.5)

        learn(self.model, self.optimizer, steps, after_step)
        return self

    def save(self, folder, extra=None):
        return fs.save_checkpoint(folder, self.model, self.optimizer, **self.more, extra=extra)

    def load(self, folder):
        return fs.load_checkpoint(folder, self.model, self.optimizer, **self.more)

    def outcome(self):
        whole = getattr(self.model, "whole", lambda _, x: x)
        return fs.full_state_dict(self.model), {name: whole(name, x) for name, x in self.more["average"].items()}


def assert_goes_on_from(folder, plan=None):
    run = Run(7, plan)
    assert run.load(folder) == {"step": 1}
    assert_close(run.learn(range(1, 5)).outcome(), Run(0).learn(range(5)).outcome(), rtol=1e-9, atol=1e-12)


def between_plans(folder):
    for i, plan in enumerate(PLANS):
        Run(dist.get_rank(), plan).learn(range(1)).save(folder / str(i), {"step": 1})  # `seldom` has no state yet.
        assert_goes_on_from(folder / str(i), PLANS[i - 1])
        assert_goes_on_from(folder / "one", plan)


def draws():
    return torch.rand(()).item(), np.random.normal(), random.random()


def each_rank_has_its_random_state_and_all_see_damage(folder):
    run = Run(0, {"zero": 3})
    torch.manual_seed(dist.get_rank())
    run.save(folder)
    expected, last = draws(), run.save(folder)
    if dist.get_rank() == 0:
        (last / "rank-00003.safetensors").unlink()
    with pytest.warns(match="rank-00003") if dist.get_rank() == 0 else torch.enable_grad():
        run.load(folder)
    assert draws() == expected


@pytest.mark.slow
def test_a_checkpoint_loads_under_any_other_plan(tmp_path):
    Run(0).learn(range(1)).save(tmp_path / "one", {"step": 1})
    second = partial(each_rank_has_its_random_state_and_all_see_damage, tmp_path / "random")
    on_ranks(4, partial(between_plans, tmp_path), second)
    for i in range(len(PLANS)):
        assert_goes_on_from(tmp_path / str(i))


def test_a_stored_checkpoint_of_version_2_loads():
    assert_goes_on_from(ASSETS / "stored/checkpoint-v2")


def flip_a_bit(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "manifest.json"])
@pytest.mark.parametrize(
    "harm",
    [
        flip_a_bit,
        lambda path, _: path.write_bytes(path.read_bytes()[:100]),
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.unlink(),
        lambda path, other: shutil.copy(other, path),
    ],
)
def test_a_damaged_or_mixed_save_is_named_and_the_one_before_is_used(tmp_path, name, harm):
    run = Run(0)
    run.save(tmp_path)
    before, last = run.learn(range(1)).save(tmp_path, {"step": 1}), run.learn([1]).save(tmp_path)
    assert sorted(tmp_path.iterdir()) == [before, last]
    harm(last / name, before / name)
    with pytest.warns(RuntimeWarning, match=f"{last}.*{before}, is used"):
        assert_goes_on_from(tmp_path)
    shutil.rmtree(run.save(tmp_path))
    shutil.rmtree(before)  # That save spared it.
    with pytest.raises(fs.InputError, match=f"{last}.*no whole save before"):
        run.load(tmp_path)


def test_a_save_that_is_broken_off_leaves_no_trace(tmp_path, monkeypatch):
    run = Run(0).learn(range(1))
    first = run.save(tmp_path, {"step": 1})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "write_text", lambda *_: 1 / 0)
        run.learn([1]).save(tmp_path)
    assert_goes_on_from(tmp_path)
    assert [first, run.save(tmp_path)] == sorted(tmp_path.iterdir())


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    save, run = Run(0).save(tmp_path / "save"), Run(1)
    before = run.outcome()
    with pytest.raises(fs.InputError, match="another kind"):
        fs.load_checkpoint(save, run.model, torch.optim.SGD(run.model.parameters()))
    with pytest.raises(fs.InputError, match="weights/free is extra"):
        fs.load_checkpoint(save, torch.nn.Linear(2, 2))
    with pytest.raises(fs.InputError, match="no checkpoint here"):
        run.load(tmp_path)
    with pytest.raises(fs.SettingError, match="average's free is not laid out"):
        fs.save_checkpoint(tmp_path, run.model, average={"free": torch.ones(2)})
    with pytest.raises(fs.SettingError, match="cannot hold a range"):
        run.save(tmp_path / "save", range(3))
    later = run.save(tmp_path / "save") / "manifest.json"
    later.write_text(json.dumps(json.loads(later.read_text()) | {"version": 99}))
    with pytest.raises(fs.InputError, match="Upgrade foldspeed"):
        run.load(tmp_path / "save")
    assert_close(run.outcome(), before, rtol=0, atol=0)


_SIMPLE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(
        _SIMPLE | st.lists(st.integers()).map(Counter),
        lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(_SIMPLE, x),
        max_leaves=8,
    )
)
def test_plain_values_come_back_as_they_were(value):
    back = checkpoint._decoded(json.loads(json.dumps(checkpoint._encoded(value), sort_keys=True)))
    assert (back, type(back)) == (value, type(value))
