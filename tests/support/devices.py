"""Where the tests run `triton`: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # It is read when Triton is imported, which importing the ops does.
TRITON_DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
triton = pytest.mark.triton
TRITON = pytest.param("triton", marks=triton)


def device_of(backend):
    return TRITON_DEVICE if backend == "triton" else torch.device("cpu")
