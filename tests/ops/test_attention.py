"""`foldspeed.attention`, against attention written out here and against torch's."""

import pytest
import torch
import torch.nn.functional as F

import foldspeed as fs
from foldspeed.ops.comparison import relative_errors
from tests.support.devices import HAS_GPU, TRITON
from tests.support.errors import assert_within


def each_backend(test):
    test = pytest.mark.usefixtures("on_its_device")(test)
    return pytest.mark.parametrize("backend", ["reference", "tiled", "native", TRITON])(test)


def plain(q, k, v, bias, mask):
    scores = torch.einsum("brqhd,brkhd->brhqk", q, k) / 32**0.5 + bias + mask[:, :, None, None]
    return torch.einsum("brhqk,brkhd->brqhd", scores.softmax(-1), v)


def stock(q, k, v, bias, mask):
    q, k, v = (x.transpose(2, 3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, (bias + mask[:, :, None, None]).to(q.dtype)).transpose(2, 3)


def results(function, dtype):
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    shapes = dict.fromkeys("qkv", (2, 18, 20, 4, 32)) | {"bias": (2, 1, 4, 20, 20), "mask": (2, 18, 20)}
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    inputs["mask"] -= 1e9 * (torch.rand(2, 18, 20, generator=generator) < 0.3)
    inputs = {name: x.bfloat16().to(dtype).requires_grad_() for name, x in inputs.items()}
    out = function(**inputs)
    out.backward(torch.randn(out.shape, generator=generator).bfloat16().to(dtype))
    return {"out": out.detach()} | {name: x.grad for name, x in inputs.items()}


@each_backend
@pytest.mark.parametrize("peer", [plain, stock])
def test_the_result_and_all_five_gradients(backend, peer):
    truth = results(peer, torch.float64)

    def ours(**inputs):
        return fs.attention(**inputs, backend=backend)

    assert_within(relative_errors(results(ours, torch.float32), truth), 1e-5)
    if backend != "triton" or HAS_GPU:
        stock_errors = relative_errors(results(plain, torch.bfloat16), truth)
        limits = {name: 1.25 * error for name, error in stock_errors.items()}
        assert_within(relative_errors(results(ours, torch.bfloat16), truth), limits)


@each_backend
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_fully_masked_row_averages_v_and_its_scores_take_no_gradient(backend, hidden):
    q, k, v = (torch.randn(2, 5, 2, 8, requires_grad=True) for _ in range(3))
    mask = torch.tensor([[hidden], [True if hidden is False else 0.0]]).expand(2, 5)
    out = fs.attention(q, k, v, mask=mask, backend=backend)
    torch.testing.assert_close(out[0], v[0].mean(0).expand(5, 2, 8))
    out.square().sum().backward()
    assert not q.grad[0].any() and not k.grad[0].any() and q.grad[1].all()


@each_backend
@pytest.mark.parametrize("score", [1e20, torch.inf, torch.nan])
def test_a_masked_key_has_no_say_whatever_its_score(backend, score):
    q, k, v = (torch.randn(1, 5, 2, 8) for _ in range(3))
    bias = torch.zeros(1, 2, 5, 5).index_fill_(-1, torch.tensor(4), score)
    out = fs.attention(q, k, v, bias, torch.arange(5) < 4, backend=backend)
    torch.testing.assert_close(out, fs.attention(q, k[:, :4], v[:, :4], backend="reference"))


@each_backend
def test_a_bias_shared_by_the_batch_gets_the_sum_of_its_gradients(backend):
    q, shared = torch.randn(3, 2, 5, 2, 8), torch.randn(2, 5, 5, requires_grad=True)
    each = shared.detach().repeat(3, 1, 1, 1, 1).requires_grad_()
    for bias in (shared, each):
        fs.attention(q, q, q, bias, backend=backend).square().sum().backward()
    torch.testing.assert_close(shared.grad, each.grad.sum((0, 1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(3, 4, 2, 8)}, r"\[3, 5, 2, 8\] and \[3, 4, 2, 8\]"),
        ({"bias": torch.zeros(3, 2, 5, 5)}, r"bias has shape \[3, 2, 5, 5\], which does not fit \[1, 2, 5, 5\]"),
        ({"mask": torch.ones(3, 4, dtype=torch.bool)}, "mask has shape"),
        ({"mask": torch.ones(3, 5, dtype=torch.int64)}, "Give bool"),
        ({"backend": "cuda"}, "Choose one of: auto, native"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fs.attention(**dict.fromkeys("qkv", torch.zeros(3, 5, 2, 8)) | change)
