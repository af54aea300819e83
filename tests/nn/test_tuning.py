import copy

import pytest
import torch
from torch.testing import assert_close

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.ops.comparison import relative_errors
from tests.support.errors import assert_within
from tests.support.models import example, gradients, small_config

CONFIG = small_config()


def adapted(backend="native"):
    fs.nn.add_lora(model := fs.accelerate(randomise(fs.AlphaFold(CONFIG)), backend), ["*"], rank=2)
    return model


def test_new_adapters_change_no_bit():
    plain = randomise(fs.AlphaFold(CONFIG))
    plain.single.weight.data[0, 0] = -0.0
    fs.nn.add_lora(model := copy.deepcopy(plain), ["evoformer", "single"])
    merged = fs.nn.merged_state(model)
    assert {name: x.numpy().tobytes() for name, x in merged.items()} == {
        name: x.numpy().tobytes() for name, x in plain.state_dict().items()
    }
    assert {name.rpartition(".")[2] for name, x in model.named_parameters() if x.requires_grad} == {"up", "down"}


def test_the_fused_kernels_give_the_adapters_their_true_gradients():
    batch = example(CONFIG, recycles=0)
    ours, true = (gradients(x, batch)[1] for x in (randomise(adapted()), randomise(adapted("reference")).double()))
    assert all((x is None) != name.endswith((".up", ".down")) for name, x in ours.items())
    ours, true = ({name: x for name, x in each.items() if x is not None} for each in (ours, true))
    assert_within(relative_errors(ours, true), 5e-3)


def test_a_saved_model_has_them_merged(tmp_path):
    (model := randomise(adapted()).eval()).save(tmp_path / "merged.safetensors")
    with torch.no_grad():
        found = [x(example(CONFIG, recycles=0))["pair"] for x in (fs.AlphaFold.from_file(tmp_path), model)]
    assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("pattern", "start"),
    [("heads", "heads."), ("evoformer.blocks.[1-3]", "evoformer.blocks.1."), ("single.b*", "single.bias")],
)
def test_freezing_by_pattern(pattern, start):
    fs.nn.freeze(model := fs.AlphaFold(CONFIG), [pattern])
    assert all(x.requires_grad != name.startswith(start) for name, x in model.named_parameters())
