"""What the system can tell of this process's memory, and how the process asks for it."""

import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from foldspeed.errors import SettingError

if TYPE_CHECKING:
    import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_ROOT = Path("/")

# For each version of control groups: where they are, the limit, the usage, and the part of that which is only cache.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", r"(?:in)?active_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file"),
}


def spare_page_faults() -> None:
    """Settings of the whole process, which a command may make and the library may not. Call it before torch's import.

    Left alone, glibc hands each step's small tensors back to the system, and the next step faults them in again. Large
    tensors take a fault for every 4 KB unless torch asks for huge pages.
    """
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    keep_freed(True)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed(keep: bool) -> None:
    """Whether freed tensors stay with the process. If none does, its size is that of the tensors that are alive."""
    if (glibc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        glibc.mallopt(_TRIM_THRESHOLD, 2**29 if keep else 2**20)
        glibc.mallopt(_MMAP_THRESHOLD, 2**25 if keep else 2**18)


def release_freed() -> None:
    """Hand back to the system what the allocator is keeping for later."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def available(device: "torch.device | None" = None) -> float:
    """How many more bytes this process may take, of a GPU's memory or else the host's.

    It is infinite where the system does not say. FOLDSPEED_MEMORY, in GB, takes the place of what the system says.
    """
    if given := os.environ.get("FOLDSPEED_MEMORY", "").strip():
        with suppress(ValueError):
            if (gigabytes := float(re.sub("(?i)gb?$", "", given))) > 0:
                return gigabytes * 1e9
        raise SettingError(f"FOLDSPEED_MEMORY is {given!r}. Give a number of GB above 0, such as 64, or unset it.")
    if device is not None and device.type == "cuda":
        import torch

        kept_for_later = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_for_later
    return max(0, min([*_of_machine(), *_of_groups(), *_of_address_space()], default=math.inf))


def kilobytes_in(file: str) -> dict[str, int]:
    """The sizes that one of Linux's files under /proc lists, in bytes. Elsewhere there are none."""
    return {name: 1024 * int(size) for name, size in re.findall(r"^(\w+):\s+(\d+) kB", _read(_ROOT / file), re.M)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _of_machine() -> Iterator[int]:
    if "MemAvailable" in (sizes := kilobytes_in("proc/meminfo")):
        yield sizes["MemAvailable"] + sizes.get("SwapFree", 0)
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _of_groups() -> Iterator[int]:
    """Containers and SLURM limit a job by its control group, or by one above it."""
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)", _read(_ROOT / "proc/self/cgroup"), re.M):
        for mount, limit, usage, cache in (_GROUPS[name] for name in controllers.split(",") if name in _GROUPS):
            for folder in (_ROOT / mount / part for part in (Path(group), *Path(group).parents)):
                most, used = (_read(folder / name).strip() for name in (limit, usage))
                if most.isdigit() and used.isdigit():
                    cached = re.findall(rf"^{cache} (\d+)", _read(folder / "memory.stat"), re.M)
                    yield int(most) - int(used) + sum(map(int, cached))


def _of_address_space() -> Iterator[int]:
    if sys.platform == "linux":
        import resource

        if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield most - kilobytes_in("proc/self/status").get("VmSize", 0)
