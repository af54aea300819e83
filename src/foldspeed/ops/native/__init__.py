"""The C++ kernels in `csrc/`, loaded with ctypes and registered as torch operators."""
