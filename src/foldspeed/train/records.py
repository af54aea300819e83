"""How a run is going: its lines of JSON, its events for TensorBoard and its plot. Only rank 0 keeps them."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from foldspeed import extras, report
from foldspeed.files import append_line, write_text
from foldspeed.train.folder import RunFolder
from foldspeed.train.validation import SCORES, worth

log = logging.getLogger(__name__)

_OF_THE_STEP = ("grad_norm", "learning_rate", "loss_scale", "seconds", "data_seconds")
_MOST_POINTS = 20_000


class Records:
    """Those after step `steps` are dropped, since it will take those steps again."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        self.out, self.metrics, self.validation = folder.metrics.parent, folder.metrics, folder.validation
        for path in filter(Path.exists, (self.metrics, self.validation)):
            write_text(path, "".join(json.dumps(x) + "\n" for x in _lines(path) if x["step"] <= steps))
        self.validated = list(_lines(self.validation))
        self._board: Any = None
        self._first_step, self._has_board = steps + bool(steps or self.validated), extras.has("tensorboard")
        for extra, purpose in (("tensorboard", "Watching the run in TensorBoard"), ("plot", "A plot of its curves")):
            if not extras.has(extra):
                log.info(extras.lacking(extra, purpose))

    def add_step(self, record: dict[str, Any]) -> None:
        _append(self.metrics, record)
        figures = {key: x for key, x in record.items() if key not in ("step", "examples")}
        self._show(
            {f"{'step' if key in _OF_THE_STEP else 'loss'}/{key}": x for key, x in figures.items()}, record["step"]
        )

    def is_best(self, record: dict[str, Any]) -> bool:
        return all(worth(record) > worth(x) for x in self.validated if x["set"] == record["set"])

    def add_validation(self, record: dict[str, Any]) -> None:
        _append(self.validation, record)
        self.validated.append(record)
        self._show({f"validation/{name}": record[name] for name in SCORES if name in record}, record["step"])

    def _show(self, figures: dict[str, float], step: int) -> None:
        if self._has_board and not self._board:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.out / "tensorboard", purge_step=self._first_step, flush_secs=20)
        for name, x in figures.items() if self._board else ():
            self._board.add_scalar(name, x, step)

    def draw(self, steps: int) -> None:
        if steps > 1 and report.can_plot():
            lines = list(_lines(self.metrics, 1 + steps // _MOST_POINTS))
            terms = [key for key in (lines[-1] if lines else ()) if key not in ("step", "examples", *_OF_THE_STEP)]
            report.plot_curves(self.out / "curves.png", lines, terms, self.validated, SCORES)

    def close(self) -> None:
        if self._board:
            self._board.close()


def _lines(path: Path, every: int = 1) -> Iterator[dict[str, Any]]:
    """A crash may have cut the last one short."""
    with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for number, line in enumerate(file):
            with suppress(ValueError):
                if number % every == 0 and line.endswith("\n"):
                    yield json.loads(line)


def _append(path: Path, record: dict[str, Any]) -> None:
    # JSON has no NaN.
    record = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    append_line(path, json.dumps(record))
