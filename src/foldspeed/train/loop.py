"""The training loop."""

import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from foldspeed.config import Config
from foldspeed.config import preset as named_preset
from foldspeed.errors import FoldspeedError, InputError, SettingError, is_out_of_memory, raise_problems
from foldspeed.files import digest, output_folder
from foldspeed.inject import accelerate
from foldspeed.memory import available
from foldspeed.model import AlphaFold, AlphaFoldLoss, Footprint
from foldspeed.ops import Choice, choose, device_for, dtype_for
from foldspeed.parallel.launch import Rank, count_ranks, launch
from foldspeed.parallel.world import World
from foldspeed.parallel.wrapper import check_plan, parallelize
from foldspeed.train.batches import examples_of, feed
from foldspeed.train.folder import Run, RunFolder, Saved
from foldspeed.train.trainer import Trainer, scaler_for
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
    devices: int | None = None,
    dap: int = 1,
    zero: int = 0,
    loss_scaling: Mapping[str, Any] | None = None,
    on_step: Callable[[dict[str, Any]], None] | None = None,
) -> Path:
    """Train on a folder of structures and alignments up to step `steps`, and return the path of the averaged weights.

    If `out` holds a run, it goes on exactly as the unbroken one would have, and settings that are left out keep their
    values. In a new run the preset is that of `weights`, or else "initial_training"; the seed is 0; the batch size
    is 1; and the precision and backend are "auto". `on_step` is given each line of `out/metrics.jsonl`.

    `devices` is the number of ranks, by default `dap`; `dap` and `zero` are as in `parallelize`. These and `device`
    change only the rounding, and may differ each time that a run goes on. `loss_scaling` has `LossScaler`'s arguments,
    for fp16; a run that goes on has the scale that it saved.
    """
    for name, value, least in (("steps", steps, 0), ("seed", seed, 0), ("batch size", batch_size, 1)):
        if value is not None and not least <= value < 2**63:
            raise SettingError(f"The {name} cannot be {value}. Give a whole number from {least} to 2**63 - 1.")
    config = named_preset(preset) if isinstance(preset, str) else preset
    if config:
        AlphaFoldLoss(config)  # It refuses what cannot be trained.
    place, *_ = _arithmetic(precision or "auto", backend or "auto", device)
    scaler_for(loss_scaling)  # It refuses bad ones.
    count = count_ranks(max(1, dap) if devices is None else devices)
    groups = check_plan(count, dap, zero=zero)
    if batch_size is not None or not Path(out).exists():
        _check_batch(batch_size or 1, groups, dap)
    settings: dict[str, Any] = {"seed": seed, "batch_size": batch_size, "precision": precision, "backend": backend}
    settings |= {"loss_scaling": dict(loss_scaling)} if loss_scaling else {}
    start = None if weights is None else find_weights(weights)
    return launch(partial(_train, data, Path(out), config, steps, start, settings, dap, zero), count, place, on_step)


def _check_batch(size: int, groups: int, dap: int) -> None:
    if size % groups:
        raise SettingError(
            f"A batch of {size} does not divide among {groups} data-parallel {'groups' if dap > 1 else 'devices'}. "
            f"Give a --batch-size that is a multiple of {groups}, or let devices share examples with --dap "
            f"{dap * groups // math.gcd(size, groups)}."
        )


def _train(
    data: str | os.PathLike[str],
    out: Path,
    config: Config | None,
    steps: int,
    start: Path | None,
    settings: dict[str, Any],
    dap: int,
    zero: int,
    rank: Rank,
) -> Path:
    from foldspeed.data import read_training_set  # Here, so that `Trainer` can be had without gemmi.

    dataset, world = read_training_set(data, out), rank.world
    raise_problems(dataset.problems)
    for note in dataset.notes:
        log.warning(note)
    settings = settings | {"data": dataset.fingerprint, "weights": digest(start) if start else None}
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    for number, theirs in enumerate(everyone := world.gather((given, config, steps))):
        if theirs != everyone[0]:
            raise SettingError(f"Rank {number} has other data, weights or flags than rank 0. Give all the same.")

    with world.first_holds(output_folder(out)):
        folder = RunFolder(out, world)
        saved = folder.read()
        changes = _changes(saved, replace(saved.run, **given), config) if saved else ""
        if saved and changes and (saved.steps or world.first(folder.weights.exists)):
            cure = f"start a new one in another folder, with --weights {folder.weights} to build on it"
            raise InputError(saved.path, f"This run began with {changes}. Resume it as it was, or {cure}.")
        saved = None if changes else saved
        run = replace(earlier := saved.run if saved else Run(), **given)
        run = replace(run, loss_scaling=earlier.loss_scaling | run.loss_scaling)
        _check_batch(run.batch_size, world.size // dap, dap)
        place, dtype, choice = _arithmetic(run.precision, run.backend, str(rank.device))
        if "loss_scaling" in given and dtype != torch.float16:
            raise SettingError("Only fp16 scales the loss. Give --precision fp16, or leave out the scale's settings.")

        model = _empty_model(saved.config, place) if saved else _first_model(config, start, run.seed).to(place)
        count, model = sum(x.numel() for x in model.parameters()), accelerate(model, run.backend)
        spread = parallelize(model, dap, zero=zero, find_unused_parameters=False) if world.size > 1 else model
        trainer = Trainer(spread, dtype, run.loss_scaling)
        if saved:
            folder.resume(saved, trainer)
            before = f" Until now it had precision {saved.run.precision} and backend {saved.run.backend}."
            log.info(f"Resuming after step {trainer.steps}.{'' if run == saved.run else before}")
        if trainer.steps < steps:
            world.each(lambda: _check_memory(trainer, dataset, choice, dap, rank.neighbours))
        if changes:
            log.warning(f"The run in {out} began with {changes}, but saved no step. A new one takes its place.")
            folder.clear()
        if not saved or run != saved.run:
            folder.save(trainer, run)
        if trainer.steps > 0 or steps == 0:
            folder.save_weights(trainer)
        plan = f" Ranks: {world.size}, with dap {dap} and ZeRO {zero}." * (world.size > 1)
        log.info(
            f"Training {model.config.name} ({count:,} parameters) on {choice} in "
            f"{str(dtype).removeprefix('torch.')}. Chains: {len(dataset.examples)}. Device: {place}.{plan}"
        )
        _run(trainer, run, dataset, folder, steps, rank.report)
    return folder.weights


def _empty_model(config: Config, device: torch.device) -> AlphaFold:
    return AlphaFold.outline(config).to_empty(device=device)


def _arithmetic(precision: str, backend: str, device: str) -> tuple[torch.device, torch.dtype, Choice]:
    place = device_for(device, backend)
    dtype = dtype_for(precision, backend, place)
    return place, dtype, choose(backend, place, dtype)


def _check_memory(trainer: Trainer, dataset: "TrainingSet", choice: Choice, dap: int, neighbours: int) -> None:
    config, sizes = trainer.model.config, trainer.model.config.features
    device = trainer.model.device
    by_size = {(min(len(each.sequence), sizes.crop), each.rows): each for each in dataset.examples}
    of_size = partial(Footprint, config, choice.backend, trainer.dtype, on_gpu=device.type != "cpu", dap=dap)
    needs = {of_size(n, rows, 0, sizes.recycles, True): example for (n, rows), example in by_size.items()}
    largest, gradients = max(needs, key=Footprint.total), sum(x.nbytes for x in trainer.parameters.values())
    free = available(device) / neighbours - gradients
    if shortfall := largest.shortfall(free, "Choose a preset with a smaller crop"):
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
    on_step: Callable[[dict[str, Any]], None],
) -> None:
    next_save, skipped = time.monotonic() + _SECONDS_BETWEEN_SAVES, 0
    config, remaining = trainer.model.config.features, range(trainer.steps, steps)
    own, groups = (trainer.parallel.data_rank, trainer.parallel.data_size) if trainer.parallel else (0, 1)
    world, share = folder.world, slice(own, None, groups)
    batches = feed(dataset.examples, config, run.seed, remaining, run.batch_size, trainer.model.device, share)
    with _deferred_interrupt(world) as interrupted, closing(batches):
        while trainer.steps < steps:
            started = time.monotonic()
            examples = examples_of(dataset.examples, run.seed, trainer.steps, run.batch_size)
            names = [example.name for example in examples]
            try:
                metrics = trainer.step(itertools.islice(batches, run.batch_size // groups), run.batch_size)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                halving = "--precision bf16, " if trainer.dtype == torch.float32 else ""
                raise FoldspeedError(
                    f"Step {trainer.steps + 1} ran out of memory on {', '.join(names)}. Use {halving}a preset "
                    "with a smaller crop (initial_training), more devices with --dap, or a larger machine. The batch "
                    "size makes no difference."
                ) from error
            bad = [name for name, value in metrics.items() if not math.isfinite(value)]
            if bad == ["grad_norm"] and trainer.scaler and metrics["loss_scale"] > trainer.scaler.min_scale:
                scale, bad = trainer.scaler.get_scale(), []
                log.info(f"Step {trainer.steps} overflowed fp16 and is skipped. The loss scale is now {scale:g}.")
            skipped = skipped + 1 if bad else 0
            if bad:
                log.warning(f"Step {trainer.steps} is skipped. Not finite for {', '.join(names)}: {', '.join(bad)}.")
            record = {"step": trainer.steps, **metrics, "examples": names, "seconds": time.monotonic() - started}
            if world.rank == 0:
                folder.log(record)

            is_stopped, is_time = world.any(interrupted.is_set(), time.monotonic() >= next_save)
            is_stuck = skipped >= _MOST_SKIPPED_IN_A_ROW or skipped == steps
            if is_stopped or is_time or is_stuck or trainer.steps == steps:
                started = time.monotonic()
                folder.save(trainer, run)
                folder.save_weights(trainer)
                next_save = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, 50 * (time.monotonic() - started))
            if is_stopped:
                log.warning(f"Stopped and saved after step {trainer.steps}. The same command resumes.")
                raise KeyboardInterrupt
            if is_stuck:
                raise FoldspeedError(
                    f"{skipped} steps in a row were not finite, so training stopped. The saved weights are from before "
                    f"them. See the examples named in {folder.metrics}, or try --precision fp32."
                )
            on_step(record)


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
