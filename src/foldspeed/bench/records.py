"""What is measured, on what, and what comes of it."""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = 1

OPS = (
    *("pair_bias", "row_attention", "column_attention", "global_attention", "starting_attention", "ending_attention"),
    *("outgoing_multiplication", "incoming_multiplication", "outer_product_mean"),
    *("msa_transition", "pair_transition", "attention"),
)


@dataclass(frozen=True)
class Case:
    subject: str  # One of OPS, "block" or "model".
    mode: str  # "forward", or "training", which is forward and backward, and for the model the update too.
    precision: str
    residues: int
    sequences: int
    preset: str = "initial_training"
    device: str = "cpu"


@dataclass(frozen=True)
class Side:
    """One way to run a case: a backend of ours, "openfold" in one of its settings, or one of `kernel_peers`."""

    runner: str
    threads: int
    chunk: int | None = None
    compiled: bool = False
    ours: bool = False  # Whether it is the side under test.

    @property
    def name(self) -> str:
        setting = " compiled" if self.compiled else f" chunk {self.chunk}" if self.chunk else " eager"
        return self.runner + (setting if self.runner == "openfold" or self.compiled else "")


@dataclass
class Result:
    case: Case
    side: Side
    times: list[float] = field(default_factory=list)  # Of each run, in seconds.
    input_bytes: int | None = None
    peak_bytes: int | None = None  # Beyond the weights and the inputs.
    flop: int | None = None
    matmul_rate: float | None = None  # The best that the machine reached between these runs, in FLOP a second.
    error: float | None = None  # Of the worst tensor, relative to its norm.
    error_sequences: int | None = None  # The size at which the error was measured.
    error_residues: int | None = None
    speedup: float | None = None  # Over the fastest other side at as many threads.
    failure: str | None = None

    @property
    def seconds(self) -> float | None:
        """The best run: whatever else the machine does can only add time."""
        return None if self.failure else min(self.times, default=None)

    @property
    def share(self) -> float | None:
        """Of the matrix-multiply rate."""
        return self.flop / self.seconds / self.matmul_rate if self.flop and self.seconds and self.matmul_rate else None

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        named = values.pop("case") | {"side": self.side.name} | values.pop("side")
        return named | {"seconds": self.seconds, "share": self.share} | values


@dataclass
class Report:
    machine: dict[str, str]
    notes: list[str]
    results: list[Result]

    def to_json(self) -> dict[str, Any]:
        results = [result.to_json() for result in self.results]
        return {"format": FORMAT, "machine": self.machine, "notes": self.notes, "results": results}
