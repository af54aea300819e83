"""The `triton` backend. Only `kernels`, and the modules that launch them, import Triton."""
