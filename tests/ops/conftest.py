import pytest

from tests.support.devices import HAS_GPU

# The interpreter takes seconds for each of the op suite's cases. CI runs every op at these shapes, and `make test-all`
# at all. Triangle multiplication's pair is square, so there the widest rows are left out too.
_IN_CI = {"test_float32": ("single", "7x17", "17x7 strided", "3x65 other", "batched", "wide")}
_IN_CI |= {"test_triton_in_16_bits_errs_no_more_than_stock_pytorch": ("7x17", "batch of one", "heads of 48")}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("triton") and item.originalname in _IN_CI and not HAS_GPU:
            shape, op = item.callspec.params["shape"], item.callspec.params["op"]
            is_listed = any(shape is item.module.SHAPES[name] for name in _IN_CI[item.originalname])
            if not is_listed or (op == "triangle_multiplication" and shape.n > 20):
                item.add_marker(pytest.mark.slow)
