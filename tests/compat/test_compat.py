import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from foldspeed.compat import DS4Sci_EvoformerAttention, triangle_attention, triangle_multiplicative_update
from foldspeed.ops.comparison import relative_errors
from tests.support.errors import assert_within


def results(function, tensors, dtype):
    leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in tensors.items()}
    out = function(**leaves)
    assert out.dtype == dtype
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype))
    return {"out": out.detach()} | {name: x.grad for name, x in leaves.items()}


def errors(ours, plain, tensors, dtype=torch.float32):
    return relative_errors(results(ours, tensors, dtype), results(plain, tensors, torch.float64))


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-2)])
@pytest.mark.parametrize("given", [(), ("mask",), ("pair",), (None, "pair"), ("mask", None), ("mask", "pair")])
def test_deepspeeds_attention(given, dtype, limit):
    mask = torch.randn(2, 18, 1, 1, 20) - 1e4 * (torch.rand(2, 18, 1, 1, 20) < 0.2)
    biases = {"mask": mask, "pair": torch.randn(2, 1, 4, 20, 20)}
    tensors = {name: torch.randn(2, 18, 20, 4, 32) for name in "qkv"} | {x: biases[x] for x in given if x}

    def ours(q, k, v, **own):
        out = DS4Sci_EvoformerAttention(q, k, v, passed := [own.get(name) for name in given])
        assert len(passed) == len(given)
        return out

    def plain(q, k, v, **own):
        scores = torch.einsum("brqhd,brkhd->brhqk", q, k) / 32**0.5 + sum(own.values())
        return torch.einsum("brhqk,brkhd->brqhd", scores.softmax(-1), v)

    assert_within(errors(ours, plain, {name: x.to(dtype) for name, x in tensors.items()}, dtype), limit)


@pytest.mark.parametrize(
    ("biases", "message"),
    [
        ([None] * 3, "at most two"),
        ([torch.ones(1, 1, 2, 4, 4)] * 2, "first bias is the mask"),
        ([torch.ones(1, 3, 1, 1, 4, dtype=torch.bool)], "added to the scores"),
        ([None, torch.ones(1, 3, 2, 4, 4)], "does not fit"),
    ],
)
def test_biases_of_other_shapes_are_refused(biases, message):
    with pytest.raises(ValueError, match=message):
        DS4Sci_EvoformerAttention(*[torch.ones(1, 3, 4, 2, 8)] * 3, biases)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.booleans(), st.integers(1, 20), st.integers(2, 20), st.sampled_from([None, 0.3]), st.booleans())
def test_cuequivariances_attention(is_batched, queries, keys, scale, is_masked):
    torch.manual_seed(0)
    batch = (2,) * is_batched
    shapes = {"q": (3, 2, queries, 8), "k": (3, 2, keys, 8), "v": (3, 2, keys, 8), "bias": (1, 2, queries, keys)}
    tensors = {name: torch.randn(*batch, *shape) for name, shape in shapes.items()}
    mask = torch.randint(2, (*batch, 3, 1, 1, keys)) if is_masked else None
    if is_masked:
        mask[..., 0, :, :, :], mask[..., 1, :, :, :2] = 0, 1

    def scores(q, k, bias, **_):
        found = q @ k.mT * (scale or 8**-0.5) + bias
        return (found.masked_fill(mask == 0, -1e9) if is_masked else found).view(-1, 3, 2, queries, keys)

    def ours(**x):
        return triangle_attention(**x, mask=mask, scale=scale)

    assert_within(errors(ours, lambda **x: scores(**x).softmax(-1) @ x["v"], tensors), 1e-5)
    _, *more = triangle_attention(**tensors, mask=mask, scale=scale, return_aux=True)
    torch.testing.assert_close(more, [scores(**tensors).logsumexp(-1), scores(**tensors).amax(-1)])


@pytest.mark.parametrize(
    ("direction", "batch", "biased"), [*itertools.product(("outgoing", "incoming"), ((), (2, 1)), (0, 1))]
)
def test_cuequivariances_multiplication(direction, batch, biased):
    mask, tensors = torch.rand(*batch, 7, 7) > 0.3, {"x": torch.randn(*batch, 7, 7, 12)}
    for name, outputs in {"p_in": 24, "g_in": 24, "p_out": 12, "g_out": 12}.items():
        tensors |= {f"{name}_weight": torch.randn(outputs, 12) / 3} | (
            {f"{name}_bias": torch.randn(outputs)} if biased else {}
        )
    tensors |= {f"norm_{x}_{y}": torch.randn(12) for x in ("in", "out") for y in ("weight", "bias") if biased}

    def plain(x, **w):
        def layer(name, y):
            own = w.get(f"{name}_weight"), w.get(f"{name}_bias")
            return F.layer_norm(y, (12,), *own, 1e-3) if name.startswith("norm") else F.linear(y, *own)

        y = layer("norm_in", x)
        sides = (layer("p_in", y) * layer("g_in", y).sigmoid() * mask[..., None]).chunk(2, -1)
        product = torch.einsum("...ikc,...jkc->...ijc" if direction == "outgoing" else "...kic,...kjc->...ijc", *sides)
        return layer("p_out", layer("norm_out", product)) * layer("g_out", y).sigmoid()

    def ours(**x):
        return triangle_multiplicative_update(**x, direction=direction, mask=mask, eps=1e-3)

    assert_within(errors(ours, plain, tensors), 1e-5)


def test_a_weight_that_is_missing_or_misshapen_is_named():
    x = torch.randn(3, 3, 8)
    with pytest.warns(UserWarning, match="_weight was not given"):
        assert triangle_multiplicative_update(x).shape == x.shape
    with pytest.raises(ValueError, match=r"p_in_weight has shape \[8, 8\]"):
        triangle_multiplicative_update(x, p_in_weight=torch.ones(8, 8))
    with pytest.raises(ValueError, match="no direction"):
        triangle_multiplicative_update(x, "sideways")
