"""Launching a kernel with the best of its tile settings.

The first large launch of a kernel at given widths times the settings, and the winner is remembered for all lengths.
Small launches take the default, so that no result depends on what ran before. FOLDSPEED_AUTOTUNE=0 makes all do so.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from triton import knobs
from triton.runtime.errors import OutOfResources

from foldspeed.errors import BackendError
from foldspeed.ops.arguments import Affine
from foldspeed.ops.triton import cards, tiles
from foldspeed.ops.triton.cards import Card
from foldspeed.ops.triton.findings import findings
from foldspeed.ops.triton.replay import Recorder
from foldspeed.ops.triton.tiles import Tile
from foldspeed.ops.triton.views import Tokens, Unbiased, block_for

LARGE = 2**14  # Tokens from which a launch fills a GPU, so that its time means something.

_chosen: dict[tuple[object, ...], Tile] = {}


class Call(NamedTuple):
    """A launch, but for its tile. The kernel's first argument is the only one that it may both read and write."""

    kernel: Any
    size: str
    programs: Callable[[Tile], int]
    arguments: Sequence[Any]
    constants: dict[str, Any]
    most: tuple[int, int] = (128, 256)  # BN and BK need be no larger.

    def fitted(self, tile: Tile) -> Tile:
        n, k = map(block_for, self.most)
        return tile._replace(n=min(tile.n, n), k=min(tile.k, k))

    def settings(self, card: Card) -> list[Tile]:
        return list(dict.fromkeys(map(self.fitted, tiles.candidates(card.family, self.kernel.__name__, self.size))))

    def keywords(self, tile: Tile) -> dict[str, Any]:
        sides = {name: side for name, side in zip(("BM", "BN", "BK"), tile) if name in self.kernel.arg_names}  # noqa: B905
        return self.constants | sides | {"num_warps": tile.warps, "num_stages": tile.stages}

    def positional(self) -> list[Any]:
        return [Unbiased(x.weight) if type(x) is Affine and x.bias is None else x for x in self.arguments]

    def run(self, tile: Tile, recorder: Recorder | None = None) -> None:
        if programs := self.programs(tile):
            positional, keywords = self.positional(), self.keywords(tile)
            compiled = self.kernel[(programs,)](*positional, **keywords)
            if recorder is not None:
                named = [keywords[name] for name in self.kernel.arg_names[len(positional) :]]
                recorder.kernel(compiled[programs, 1, 1], positional + named)


class Launcher:
    """Runs kernels on one device, with products in one dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, recorder: Recorder | None = None) -> None:
        if reason := cards.obstacle(device, (dtype,)):
            raise BackendError(f"The `triton` backend cannot run: {reason}.")
        self.device, self.dtype, self.card, self.recorder = device, dtype, cards.card(device), recorder
        assert isinstance(self.card, Card)
        # Three products in TF32 have float32's accuracy, and are still faster than one outside the tensor cores.
        self.precision = "tf32" if cards.takes_tf32(device) else "tf32x3"
        if dtype != torch.float32 or self.card.interpreted or self.card.family == "cdna":
            self.precision = "ieee"  # AMD's matrix cores take float32 as it is.

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def floats(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def size(self, *widths: int) -> str:
        """As `tiles` names them."""
        return (
            "general" if self.dtype == torch.float32 or max(widths) > 256 else "wide" if max(widths) > 128 else "narrow"
        )

    def __call__(self, call: Call, tokens: int) -> None:
        if "PRECISION" in call.kernel.arg_names:
            call.constants["PRECISION"] = self.precision
        absent = sum(1 << i for i, argument in enumerate(call.arguments) if argument is None)
        key = (call.kernel.__name__, call.size, self.dtype, absent, call.most, *call.constants.values())
        large = tokens >= LARGE
        if tile := _chosen.get((self.card, large, key)):
            try:
                return call.run(tile, self.recorder)
            except OutOfResources:  # An input in a wider dtype takes more.
                pass
        assert isinstance(self.card, Card)
        settings = call.settings(self.card)
        if large and len(settings) > 1 and os.environ.get("FOLDSPEED_AUTOTUNE") != "0" and not self.recorder:
            settings.insert(0, _fastest(call, settings, self.card, " ".join(map(str, key))))
        for setting in (*settings, tiles.LAST_RESORT):
            try:
                call.run(setting, self.recorder)
            except OutOfResources as error:
                reason = str(error).partition(". Reducing")[0]
            else:
                _chosen.setdefault((self.card, large, key), setting)
                return None
        raise BackendError(
            f"{key[0]} does not fit {self.card.name} at these widths ({reason}). Use the `tiled` backend."
        )


def _fastest(call: Call, settings: list[Tile], card: Card, key: str) -> Tile:
    known = findings(card)
    for tile in settings:
        if list(tile) == known.tiles.get(key):
            return tile
    if not card.interpreted and torch.cuda.is_current_stream_capturing():
        return settings[0]
    if isinstance(out := call.arguments[0], Tokens):
        spare = out._replace(data=out.data.new_empty_strided(out.data.shape, out.data.stride()))
        call = call._replace(arguments=[spare, *call.arguments[1:]])
    # Another setting must win by more than the noise, or two runs on one kind of card would round differently.
    best = min(settings, key=lambda tile: milliseconds(call, tile) * (1 if tile == settings[0] else 1.03))
    known.tiles[key] = list(best)
    known.save()
    return best


def milliseconds(call: Call, tile: Tile, repeats: int = 5) -> float:
    """The best of some runs. It is infinite for a setting that does not fit."""
    if knobs.runtime.interpret:
        return 0  # The interpreter's time means nothing.
    try:
        call.run(tile)
    except OutOfResources:
        return float("inf")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(1_000_000)  # Python gets ahead meanwhile, so that its own time is not counted.
    for mark in marks:
        call.run(tile)
        mark.record()
    marks[-1].synchronize()
    return min(before.elapsed_time(after) for before, after in zip(marks, marks[1:], strict=False))  # noqa: RUF007
