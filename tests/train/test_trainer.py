from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.train import Trainer, learning_rate
from foldspeed.train.batches import Order
from tests.support.errors import assert_within
from tests.support.models import example, gradients, small_config, with_features

CONFIG = small_config()


@pytest.mark.parametrize(("step", "rate"), [(1, 1e-6), (500, 5e-4), (1000, 1e-3), (50_000, 1e-3), (50_001, 9.5e-4)])
def test_alphafolds_schedule(step, rate):
    assert learning_rate(fs.Config().train, step) == pytest.approx(rate)


@pytest.mark.parametrize(("schedule", "rate"), [("linear", 0.75), ("cosine", 0.85355), ("constant", 1)])
def test_a_quarter_through_each_schedule(schedule, rate):
    recipe = fs.config.TrainConfig(1, 0, decay_start=10, decay_steps=100, decay_to=0, schedule=schedule)
    assert learning_rate(recipe, 35) == pytest.approx(rate, rel=1e-4)


def test_a_step_clips_the_batchs_gradient_then_takes_adams_step_then_averages():
    model = randomise(fs.AlphaFold(CONFIG))
    # Different lengths, and different numbers of templates.
    batches = [example(CONFIG), example(small_config(crop=9), templates=(), seed=1)]
    before = {name: x.detach().clone() for name, x in model.named_parameters()}
    (first_loss, first), (second_loss, second) = (gradients(model, batch) for batch in batches)
    mean = {name: (14**0.5 * first[name] + 9**0.5 * second[name]) / 2 for name in first}
    norm = torch.cat([x.flatten() for x in mean.values()]).double().norm().item()

    trainer, recipe = Trainer(model), CONFIG.train
    metrics = trainer.step(batches, 2)
    assert metrics["loss"] == pytest.approx((first_loss + second_loss).item() / 2)
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-4) and norm > 1
    for name, x in model.named_parameters():
        assert_close(x.grad, mean[name] * 0.1 / norm, rtol=1e-3, atol=1e-7)
        change = -recipe.learning_rate / recipe.warmup_steps * x.grad / (x.grad.abs() + recipe.adam_eps)
        assert_close(x.detach(), before[name] + change, rtol=0, atol=3e-7)
        assert_close(trainer.average[name], before[name] + (1 - recipe.average_decay) * change, rtol=0, atol=3e-7)


def test_a_step_that_is_not_finite_changes_nothing():
    trainer, batch = Trainer(randomise(fs.AlphaFold(CONFIG))), example(CONFIG)
    before = {name: x.clone() for name, x in trainer.state().items()}
    metrics = trainer.step([batch | {"chi_angles": batch["chi_angles"] * torch.nan}], 1)
    assert metrics["chi"] != metrics["chi"] and trainer.steps == 1
    assert all(torch.equal(x, before[name]) for name, x in trainer.state().items())


@pytest.mark.slow
def test_it_memorises_a_short_chain():
    config = with_features("tiny", crop=14)
    trainer, batch = Trainer(fs.AlphaFold(config)), example(config, templates=(), recycles=0)
    first, *_, last = (trainer.step([batch], 1) for _ in range(300))
    terms = ("backbone_fape", "sidechain_fape", "distogram", "masked_msa", "chi")
    assert_within({term: last[term] / first[term] for term in terms}, 0.5)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(count=st.integers(1, 12), size=st.integers(1, 7), seed=st.integers(0, 2**63 - 1))
def test_each_epoch_takes_every_example_once_whatever_the_batch_size(count, size, seed):
    taken = [x for step in range(count) for x in Order(range(count), seed).of_step(step, size)]
    assert all(Counter(taken[start : start + count]) == Counter(range(count)) for start in range(0, len(taken), count))
    assert taken == [Order(range(count), seed).of_step(step, 1)[0] for step in range(count * size)]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    weights=st.lists(st.floats(0, 100), min_size=1, max_size=12).filter(lambda x: sum(x) > 0.1), seed=st.integers(0, 99)
)
def test_an_epoch_has_each_example_as_often_as_its_weight_says(weights, seed):
    taken = Order(range(len(weights)), seed, np.array(weights)).of_step(3, len(weights))
    expected = np.array(weights) * len(weights) / sum(weights)
    assert (abs(np.bincount(taken, minlength=len(weights)) - expected) < 1).all()
