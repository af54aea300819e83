"""The hardware and the versions, as a measurement or a bug report needs them."""

import importlib
import platform
import re
from contextlib import suppress
from pathlib import Path

import torch

import foldspeed


def describe(device: torch.device) -> dict[str, str]:
    machine = {"cpu": _cpu(), "system": f"{platform.system()} {platform.machine()}", "torch": str(torch.__version__)}
    machine["foldspeed"] = foldspeed.__version__
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        kind = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        machine["gpu"] = f"{card.name}, {kind}, {card.total_memory / 1e9:.0f} GB"
        with suppress(ImportError):
            machine["Triton"] = importlib.import_module("triton").__version__
    return machine


def _cpu() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()
