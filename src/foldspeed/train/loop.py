"""The training loop."""

import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from foldspeed.errors import FoldspeedError, is_out_of_memory
from foldspeed.features import Batch
from foldspeed.parallel.world import World
from foldspeed.train.batches import Order, feed
from foldspeed.train.folder import RunFolder
from foldspeed.train.records import Records
from foldspeed.train.settings import Run
from foldspeed.train.trainer import Trainer
from foldspeed.train.validation import SCORES, validate

if TYPE_CHECKING:
    from foldspeed.data import Example

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 30  # At least; more where saving would take over a fiftieth of the time.
_MOST_SKIPPED_IN_A_ROW = 10


@dataclass
class Loop:
    """Every rank runs it. Only rank 0 has `records`."""

    trainer: Trainer
    run: Run
    order: Order["Example"]
    held_out: Sequence["Example"]
    folder: RunFolder
    records: Records | None
    workers: int

    def until(self, steps: int, on_step: Callable[[dict[str, Any]], None]) -> None:
        trainer, world, (own, groups) = self.trainer, self.folder.world, self.trainer.place
        if self.held_out and not world.first(lambda: self._is_validated(steps)):
            self._validate()
        next_save, skipped, share = time.monotonic() + _SECONDS_BETWEEN_SAVES, 0, slice(own, None, groups)
        sizes = range(trainer.steps, steps), self.run.batch_size
        batches = feed(self.order, trainer.model.config, *sizes, trainer.model.device, share, self.workers)
        with _deferred_interrupt(world) as interrupted, closing(batches):
            while trainer.steps < steps:
                record, is_skipped = self._step(itertools.islice(batches, self.run.batch_size // groups))
                skipped = skipped + 1 if is_skipped else 0
                is_stopped, is_time = world.any(interrupted.is_set(), time.monotonic() >= next_save)
                is_stuck, is_last = skipped >= _MOST_SKIPPED_IN_A_ROW or skipped == steps, trainer.steps == steps
                is_due = bool(self.held_out) and (is_last or trainer.steps % self.run.validation.every == 0)
                if is_stopped or is_time or is_stuck or is_last or is_due:
                    started = time.monotonic()
                    self.folder.save(trainer, self.run)
                    self.folder.save_weights(trainer)
                    self._draw(not is_due)
                    next_save = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, 50 * (time.monotonic() - started))
                if is_stopped:
                    log.warning(f"Stopped and saved after step {trainer.steps}. The same command resumes.")
                    raise KeyboardInterrupt
                if is_stuck:
                    raise FoldspeedError(
                        f"{skipped} steps in a row were not finite, so training stopped. The saved weights are from "
                        f"before them. See the examples named in {self.folder.metrics}, or try --precision fp32."
                    )
                if is_due:
                    self._validate()
                on_step(record)

    def _step(self, batches: Iterator[Batch]) -> tuple[dict[str, Any], bool]:
        """-> its line of the metrics, and whether it was skipped for a fault."""
        trainer, started, waits = self.trainer, time.monotonic(), list[float]()
        names = [example.name for example in self.order.of_step(trainer.steps, self.run.batch_size)]
        with self._minding_memory(f"Step {trainer.steps + 1}", names, "--crop"):
            metrics = trainer.step(_timed(batches, waits), self.run.batch_size)
        faults = [
            f"{name}: {', '.join(bad)}"
            for name, terms in zip(names, trainer.terms, strict=True)
            if (bad := [term for term, x in terms.items() if not math.isfinite(x)])
        ]
        if not faults and not math.isfinite(metrics["grad_norm"]):
            if trainer.scaler and metrics["loss_scale"] > trainer.scaler.min_scale:
                scale = trainer.scaler.get_scale()
                log.info(f"Step {trainer.steps} overflowed fp16 and is skipped. The loss scale is now {scale:g}.")
            else:
                faults = [f"{', '.join(names)}: grad_norm"]
        if faults:
            log.warning(f"Step {trainer.steps} is skipped. Not finite for {'; '.join(faults)}.")
        times = {"seconds": time.monotonic() - started, "data_seconds": sum(waits)}
        record = {"step": trainer.steps, **metrics, "examples": names, **times}
        if self.records:
            self.records.add_step(record)
        return record, bool(faults)

    def _is_validated(self, last: int) -> bool:
        """A run that was stopped where none is due goes on without, as the unbroken one did."""
        done, steps = [x["step"] for x in self.records.validated] if self.records else [], self.trainer.steps
        return steps in done or (bool(done) and steps != last and steps % self.run.validation.every != 0)

    def _validate(self) -> None:
        world, records = self.folder.world, self.records
        with self._minding_memory("Validation", [x.name for x in self.held_out], "validation.crop"):
            record = validate(self.trainer, self.held_out, self.run.validation, world)
        if is_best := world.first(lambda: records and records.is_best(record)):
            if records and (last := records.validated[-1:]) and last[0]["set"] != record["set"]:
                self._set_best_aside(last[0]["step"])
            self.folder.save_weights(self.trainer, self.folder.best)
        if records:
            records.add_validation(record)
        figures = ", ".join(f"{title} {record[name]:.3f}" for name, title in SCORES.items() if name in record)
        log.info(f"Validation at step {record['step']}: {figures}.{' The best so far.' if is_best else ''}")
        self._draw(True)

    def _set_best_aside(self, step: int) -> None:
        if (best := self.folder.best).exists() and not (aside := best.with_stem(f"best-until-{step}")).exists():
            best.rename(aside)
            log.warning(f"Validation has changed, so its scores start anew. The best weights until now are in {aside}.")

    def _draw(self, is_wanted: bool) -> None:
        if self.records and is_wanted:
            self.records.draw(self.trainer.steps)

    @contextmanager
    def _minding_memory(self, what: str, names: Sequence[str], crop: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            halving = "--precision bf16, " if self.trainer.dtype == torch.float32 else ""
            raise FoldspeedError(
                f"{what} ran out of memory on {', '.join(names)}. Use {halving}a smaller {crop} or --max-seq, more "
                "devices with --dap, or a larger machine. The batch size makes no difference."
            ) from error


def _timed(batches: Iterator[Batch], waits: list[float]) -> Iterator[Batch]:
    started = time.monotonic()
    for batch in batches:
        waits.append(time.monotonic() - started)
        yield batch
        started = time.monotonic()


@contextmanager
def _deferred_interrupt(world: World) -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM only sets the event, so that the step can end and be saved. A second acts at once.

    One of several ranks can be sent two for one, by SLURM and by its launcher, so it leaves the second to the launcher.
    """
    event = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        if world.rank == 0 and not event.is_set():
            os.write(2, b"\nFinishing this step, then saving. Interrupt again to stop at once.\n")  # Takes no lock.
        event.set()
        if world.size == 1:
            restore()

    for number in numbers:
        signal.signal(number, note)
    try:
        yield event
    finally:
        restore()
