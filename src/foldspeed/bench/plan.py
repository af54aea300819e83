"""From what the user asked for to the cases, and the sides of each."""

import itertools
import multiprocessing
import platform
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from foldspeed import config
from foldspeed.bench import kernel_peers, peer
from foldspeed.bench.records import OPS, Case, Side
from foldspeed.errors import SettingError
from foldspeed.machine import describe
from foldspeed.ops import choose, device_for, dtype_for

_GROUPS = {"ops": OPS, "all": (*OPS, "block", "model")}
_CHUNKS = (4, 16, 64)
_PEERS = {"openfold": ("eager", "chunked", "compiled")} | {
    f"openfold-{x}": (x,) for x in ("eager", "chunked", "compiled")
}


class Plan(NamedTuple):
    cases: dict[Case, list[Side]]
    machine: dict[str, str]
    notes: list[str]
    stock_allocator: bool


def plan(
    subjects: Sequence[str] = (),
    *,
    residues: Sequence[int] = (256,),
    sequences: int = 128,
    modes: Sequence[str] = (),
    precisions: Sequence[str] = (),
    threads: Sequence[int] = (),
    backend: str = "auto",
    against: Sequence[str] = (),
    preset: str = "initial_training",
    stock_allocator: bool = False,
    device: str = "auto",
) -> Plan:
    """What is left out is as in `foldspeed bench --help`."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        raise SettingError("bench cannot measure on this system. On Windows, run it under WSL.")
    notes, place = [], device_for(device, backend)
    if place.type == "mps":
        if device != "auto":
            raise SettingError("bench cannot measure the memory of Apple's GPUs. Use --device cpu.")
        notes.append("This measures the CPU, as bench cannot measure the memory of Apple's GPUs.")
        place = torch.device("cpu")
    if not precisions:
        precisions = ("fp32", "bf16") if dtype_for("auto", backend, place) == torch.bfloat16 else ("fp32",)
        if "bf16" not in precisions:
            notes.append("bf16 is left out, as it is no faster here. --precision bf16 measures it all the same.")
    missing = [name for name in kernel_peers.PACKAGES if not kernel_peers.is_installed(name)]
    for name in set(against) & set(missing):
        raise SettingError(f"{name} is not installed: there is no module {kernel_peers.PACKAGES[name]}.")
    if not against and place.type == "cuda":
        against = ("compiled", *(name for name in kernel_peers.PACKAGES if name not in missing))
        notes += [f"{name} is left out, as it is not installed." for name in missing]
    elif not against:
        against = ("openfold" if peer.version() else "reference",)
        if not peer.version():
            notes.append(f"OpenFold is not installed, so the baseline is `reference`. To install it: {peer.INSTALL}")
    elif set(against) & set(_PEERS) and not peer.version():
        raise SettingError(f"OpenFold is not installed. Run: {peer.INSTALL}")

    _check_names("subject", subjects, ("block", "model", *_GROUPS, *OPS))
    _check_names("mode", modes, ("forward", "training"))
    _check_names("precision", precisions, ("fp32", "bf16", "fp16"))
    _check_names("baseline", against, (*_PEERS, *kernel_peers.PACKAGES, "compiled", "reference", "tiled", "none"))
    for name, values in (("residues", residues), ("sequences", [sequences]), ("threads", threads)):
        if min(values, default=1) < 1:
            raise SettingError(f"The number of {name} cannot be {min(values)}. Give 1 or more.")
    config.preset(preset)

    names = [name for given in subjects or ("ops", "block") for name in _GROUPS.get(given, (given,))]
    counts = list(dict.fromkeys(threads)) or [torch.get_num_threads()]
    choices = {precision: choose(backend, place, dtype_for(precision)) for precision in precisions}
    cases = {}
    for subject, mode, n, precision in itertools.product(names, modes or ("forward", "training"), residues, precisions):
        case = Case(subject, mode, precision, n, sequences, preset, str(place))
        ours = [Side(choices[precision].backend, count, ours=True) for count in counts]
        cases[case] = [*ours, *dict.fromkeys(side for name in against for side in _baselines(name, case, max(counts)))]
    if set(against) & set(_PEERS) and set(names) != {"block"}:
        notes.append("OpenFold is the baseline of the block. That of the rest is `reference`: plain PyTorch.")
    if len(counts) > 1 and set(against) != {"none"}:
        notes.append(f"The baselines run on {max(counts)} threads only.")
    if "training" in (modes or ("training",)) and set(names) != {"model"} and place.type == "cpu":
        notes.append("In training, `native`'s share of the matmul rate counts the products that its backward repeats.")
    if "model" in names:
        notes.append("The model makes one pass. Each recycle would add the time of another forward one.")
    if platform.system() != "Linux" and place.type == "cpu":
        notes.append("Only Linux can forget an earlier peak of memory, so small peaks will read too low.")
    machine = describe(place) | {name: str(choice) for name, choice in choices.items()}
    machine |= {"allocator": "stock" if stock_allocator else "tuned"}
    machine |= {"openfold3": version} if (version := peer.version()) else {}
    return Plan(cases, machine, notes, stock_allocator)


def _check_names(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SettingError(f"There is no {kind} {name!r}. Choose from: {', '.join(known)}.")


def _baselines(name: str, case: Case, threads: int) -> list[Side]:
    if name in kernel_peers.PACKAGES:
        # Around torch's own kernel, the compiler fuses the rest. It cannot see into the others.
        compiled = name == "sdpa" and case.subject != "model"
        return [Side(name, threads, compiled=compiled)] if kernel_peers.serves(name, case.subject) else []
    if name == "compiled":
        return [Side("reference", threads, compiled=case.subject != "model")]
    if name not in _PEERS:
        return [] if name == "none" else [Side(name, threads)]
    if case.subject != "block":
        return [Side("reference", threads)]
    settings = {
        "eager": [Side("openfold", threads)],
        "chunked": [Side("openfold", threads, chunk) for chunk in _CHUNKS],
        "compiled": [Side("openfold", threads, compiled=True)],
    }
    return [side for setting in _PEERS[name] for side in settings[setting]]
