"""A build that runs in another process, such as an emulator, and stands in for one that is loaded. See server.cpp."""

import atexit
import ctypes
import functools
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from foldspeed.ops.native import library
from tests.support.builds import ARM, ARM_COMPILER, ARM_ROOT, compile_build, compile_file


class RemoteBuild:
    def __init__(self, name, command):
        self.name, self.process = name, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.process.communicate)
        self.cpu_level, passes_self_test = self._receive()
        assert passes_self_test

    def _receive(self):
        (length,) = struct.unpack("Q", self.process.stdout.read(8))
        return self.process.stdout.read(length)

    def call(self, kernel, backward, *fields):
        arguments, places, starts, memory = struct.pack("Q2q", 0, torch.get_num_threads(), backward), [], {}, b""
        for field in (part for each in fields for part in (each if isinstance(each, library.Variable) else [each])):
            encoded = library._encode(field)
            if isinstance(field, torch.Tensor) and field.numel():
                region = field.untyped_storage().data_ptr(), field.untyped_storage().nbytes()
                if region not in starts:
                    starts[region] = len(memory)
                    memory += ctypes.string_at(*region) + bytes(-region[1] % 16)
                places.append(len(arguments) // 8)
                encoded = struct.pack("Q", starts[region] + field.data_ptr() - region[0]) + encoded[8:]
            arguments += encoded
        for message in (kernel.encode(), arguments, np.array(places, np.uint64).tobytes(), memory):
            self.process.stdin.write(struct.pack("Q", len(message)) + message)
        self.process.stdin.flush()
        problem, memory = self._receive(), self._receive()
        if problem:
            raise ValueError(f"{kernel}: {problem.decode()}.")
        for (address, size), start in starts.items():
            ctypes.memmove(address, memory[start : start + size], size)

    def fresh(self, x):
        return x


@functools.cache
def under_qemu(name, cpu="max"):
    if not (shutil.which("qemu-aarch64") and shutil.which(ARM_COMPILER)):
        pytest.skip("Arm's builds need the Debian packages qemu-user and g++-aarch64-linux-gnu")
    server = compile_file("server", Path(__file__).with_name("server.cpp"), [], ARM_COMPILER)
    build = compile_build(name, ["-O3", "-ffp-contract=fast", *ARM[name]], ARM_COMPILER)
    return RemoteBuild(name, ["qemu-aarch64", "-cpu", cpu, "-L", ARM_ROOT, server, build])
