"""The training loop."""

import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from foldspeed.config import Config
from foldspeed.config import preset as named_preset
from foldspeed.errors import FoldspeedError, InputError, SettingError, is_out_of_memory, raise_problems
from foldspeed.files import digest, output_folder
from foldspeed.inject import accelerate
from foldspeed.memory import available
from foldspeed.model import AlphaFold, Footprint
from foldspeed.ops import Choice, choose, device_for, dtype_for
from foldspeed.train.batches import examples_of, feed
from foldspeed.train.folder import Run, RunFolder, Saved
from foldspeed.train.trainer import Trainer
from foldspeed.weights import find_weights

if TYPE_CHECKING:
    from foldspeed.data import TrainingSet

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 30  # At least; more where saving would take over a fiftieth of the time.
_MOST_SKIPPED_IN_A_ROW = 10


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    preset: str | Config | None = None,
    steps: int = 1000,
    seed: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str = "auto",
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> Path:
    """Train on a folder of structures and alignments up to step `steps`, and return the path of the averaged weights.

    If `out` holds a run, it goes on exactly as the unbroken one would have, and settings that are left out keep their
    values. In a new run the preset is that of `weights`, or else "initial_training"; the seed is 0; the batch size
    is 1; and the precision and backend are "auto". A run may go on on another device. `on_step` is given each line
    of `out/metrics.jsonl`.
    """
    from foldspeed.data import read_training_set  # Here, so that `Trainer` can be had without gemmi.

    for name, value, least in (("steps", steps, 0), ("seed", seed, 0), ("batch size", batch_size, 1)):
        if value is not None and not least <= value < 2**63:
            raise SettingError(f"The {name} cannot be {value}. Give a whole number from {least} to 2**63 - 1.")
    config = named_preset(preset) if isinstance(preset, str) else preset
    _arithmetic(precision or "auto", backend or "auto", device)
    start = None if weights is None else find_weights(weights)
    dataset = read_training_set(data, out)
    raise_problems(dataset.problems)
    for note in dataset.notes:
        log.warning(note)
    settings = {"seed": seed, "batch_size": batch_size, "precision": precision, "backend": backend}
    settings |= {"data": dataset.fingerprint, "weights": digest(start) if start else None}
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}

    with output_folder(out) as path:
        folder = RunFolder(path)
        saved = folder.read()
        if saved and (changes := _changes(saved, replace(saved.run, **given), config)):
            if saved.steps or folder.weights.exists():
                cure = f"start a new one in another folder, with --weights {folder.weights} to build on it"
                raise InputError(folder.checkpoint, f"This run began with {changes}. Resume it as it was, or {cure}.")
            log.warning(f"The run in {path} began with {changes}, but saved no step. A new one takes its place.")
            folder.metrics.unlink(missing_ok=True)
            saved = None
        run = replace(saved.run if saved else Run(), **given)
        place, dtype, choice = _arithmetic(run.precision, run.backend, device)
        if saved:
            trainer = folder.resume(saved, dtype, place)
            before = f" Until now it had precision {saved.run.precision} and backend {saved.run.backend}."
            log.info(f"Resuming after step {trainer.steps}.{'' if run == saved.run else before}")
        else:
            trainer = Trainer(_first_model(config, start, run.seed).to(place), dtype)
        if trainer.steps < steps:
            _check_memory(trainer, dataset, choice)
        folder.save(trainer, run, with_weights=trainer.steps > 0 or steps == 0)
        model = accelerate(trainer.model, run.backend)
        log.info(
            f"Training {model.config.name} ({sum(x.numel() for x in model.parameters()):,} parameters) on {choice} in "
            f"{str(dtype).removeprefix('torch.')}. Chains: {len(dataset.examples)}. Device: {place}."
        )
        _run(trainer, run, dataset, folder, steps, on_step)
    return folder.weights


def _arithmetic(precision: str, backend: str, device: str) -> tuple[torch.device, torch.dtype, Choice]:
    place = device_for(device, backend)
    if (dtype := dtype_for(precision, backend, place)) == torch.float16:
        raise SettingError("Training in fp16 needs loss scaling, which foldspeed does not have. Use bf16 or fp32.")
    return place, dtype, choose(backend, place, dtype)


def _check_memory(trainer: Trainer, dataset: "TrainingSet", choice: Choice) -> None:
    config, sizes = trainer.model.config, trainer.model.config.features
    device = trainer.model.device
    by_size = {(min(len(each.sequence), sizes.crop), each.rows): each for each in dataset.examples}
    needs = {
        Footprint(config, choice.backend, trainer.dtype, *size, 0, sizes.recycles, True, device.type != "cpu"): example
        for size, example in by_size.items()
    }
    largest, gradients = max(needs, key=Footprint.total), sum(x.nbytes for x in trainer.parameters.values())
    if shortfall := largest.shortfall(available(device) - gradients, "Choose a preset with a smaller crop"):
        raise InputError(needs[largest].structure_path, f"A step on {needs[largest].name} does not fit. {shortfall}")


def _first_model(config: Config | None, weights: Path | None, seed: int) -> AlphaFold:
    if weights is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return AlphaFold(config or Config())
    return AlphaFold.from_file(weights, config)


def _changes(saved: Saved, run: Run, config: Config | None) -> str:
    """What the saved run had that this one has not, in words."""
    if config and run.weights:
        config = config.for_weights_of(saved.config)
    changes = {
        f"seed {saved.run.seed}": run.seed != saved.run.seed,
        f"batch size {saved.run.batch_size}": run.batch_size != saved.run.batch_size,
        "other data": run.data != saved.run.data,
        "other starting weights": run.weights != saved.run.weights,
        f"preset {saved.config.name}": config is not None and config.name != saved.config.name,
        "other settings in its configuration": config is not None
        and config.name == saved.config.name
        and config != saved.config,
    }
    return " and ".join(text for text, differs in changes.items() if differs)


def _run(
    trainer: Trainer,
    run: Run,
    dataset: "TrainingSet",
    folder: RunFolder,
    steps: int,
    on_step: Callable[[dict[str, Any]], None] | None,
) -> None:
    next_save, skipped = time.monotonic() + _SECONDS_BETWEEN_SAVES, 0
    config, remaining = trainer.model.config.features, range(trainer.steps, steps)
    batches = feed(dataset.examples, config, run.seed, remaining, run.batch_size, trainer.model.device)
    with _deferred_interrupt() as interrupted, closing(batches):
        while trainer.steps < steps:
            started = time.monotonic()
            examples = examples_of(dataset.examples, run.seed, trainer.steps, run.batch_size)
            names = [example.name for example in examples]
            try:
                metrics = trainer.step(itertools.islice(batches, run.batch_size), run.batch_size)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                halving = "--precision bf16, " if trainer.dtype == torch.float32 else ""
                raise FoldspeedError(
                    f"Step {trainer.steps + 1} ran out of memory on {', '.join(names)}. Use {halving}a preset "
                    "with a smaller crop (initial_training), or a larger machine. The batch size makes no difference."
                ) from error
            bad = [name for name, value in metrics.items() if not math.isfinite(value)]
            skipped = skipped + 1 if bad else 0
            if bad:
                log.warning(f"Step {trainer.steps} is skipped. Not finite for {', '.join(names)}: {', '.join(bad)}.")
            record = {"step": trainer.steps, **metrics, "examples": names, "seconds": time.monotonic() - started}
            folder.log(record)

            if interrupted.is_set() or trainer.steps == steps or time.monotonic() >= next_save:
                started = time.monotonic()
                folder.save(trainer, run)
                next_save = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, 50 * (time.monotonic() - started))
                if interrupted.is_set():
                    log.warning(f"Stopped and saved after step {trainer.steps}. The same command resumes.")
                    raise KeyboardInterrupt
            if skipped >= _MOST_SKIPPED_IN_A_ROW or skipped == steps:
                folder.save(trainer, run)
                raise FoldspeedError(
                    f"{skipped} steps in a row were not finite, so training stopped. The saved weights are from before "
                    f"them. See the examples named in {folder.metrics}, or try --precision fp32."
                )
            if on_step:
                on_step(record)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM only sets the event, so that the step can end and be saved. A second acts at once."""
    event = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        event.set()
        os.write(2, b"\nFinishing this step, then saving. Interrupt again to stop at once.\n")  # Takes no lock.
        restore()

    for number in numbers:
        signal.signal(number, note)
    try:
        yield event
    finally:
        restore()
