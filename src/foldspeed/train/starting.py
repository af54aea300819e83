"""A rank's way from what was asked to the first step: the saved run, the data, the model and its memory."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from foldspeed.config import TrainConfig
from foldspeed.data import Example, TrainingSet
from foldspeed.data.index import index_of
from foldspeed.errors import InputError, SettingError
from foldspeed.files import output_folder
from foldspeed.inject import accelerate
from foldspeed.memory import available
from foldspeed.model import AlphaFold, Footprint
from foldspeed.nn import add_lora, freeze
from foldspeed.ops import Choice, choose, device_for, dtype_for
from foldspeed.parallel.launch import Rank
from foldspeed.parallel.wrapper import parallelize
from foldspeed.train.batches import Order, usual_workers
from foldspeed.train.folder import RunFolder, Saved
from foldspeed.train.gathering import gather
from foldspeed.train.loop import Loop
from foldspeed.train.records import Records
from foldspeed.train.selection import Selection
from foldspeed.train.settings import Plan, Request, changes
from foldspeed.train.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_NOTES = 20


def arithmetic(precision: str, backend: str, device: str) -> tuple[torch.device, torch.dtype, Choice]:
    place = device_for(device, backend)
    dtype = dtype_for(precision, backend, place)
    return place, dtype, choose(backend, place, dtype)


def check_batch(size: int, groups: int, dap: int) -> None:
    if size % groups:
        raise SettingError(
            f"A batch of {size} does not divide among {groups} data-parallel {'groups' if dap > 1 else 'devices'}. "
            f"Give a --batch-size that is a multiple of {groups}, or let devices share examples with --dap "
            f"{dap * groups // math.gcd(size, groups)}."
        )


def start(
    data: Path, out: Path, request: Request, rank: Rank, *, dap: int, zero: int, workers: int | None, accepts: bool
) -> Path:
    world, steps, read = rank.world, request.steps, functools.cache(AlphaFold.from_file)
    with world.first_holds(output_folder(out)):
        folder = RunFolder(out, world)
        saved = folder.read()
        is_void = saved is not None and not (saved.steps or world.first(folder.weights.exists))
        plan = request.plan(saved.plan if saved else None, lambda path: read(path).config, not is_void)
        if saved and is_void:
            if differences := changes(saved.plan, plan):
                log.warning(f"The run in {out} began with {', '.join(differences.values())}, but saved no step.")
                plan = request.plan(None, lambda path: read(path).config)
            saved = None
        _check_changes(saved, changes(saved.plan, plan) if saved else {}, folder, accepts)
        check_batch(plan.run.batch_size, world.size // dap, dap)
        place, dtype, choice = arithmetic(plan.run.precision, plan.run.backend, str(rank.device))
        if dtype != torch.float16 and any(key.startswith("loss_scaling.") for key in request.given):
            raise SettingError("Only fp16 scales the loss. Give --precision fp16, or leave out the scale's settings.")
        model = _model(plan, saved is not None, read, place)
        read.cache_clear()

        plan, selection, notes = _data(data, out, plan, steps, saved, folder, workers, accepts)
        told = _described(model, plan, choice, dtype)
        told += f" Ranks: {world.size}, with dap {dap} and ZeRO {zero}." * (world.size > 1)
        spread = parallelize(model, dap, zero=zero, find_unused_parameters=False) if world.size > 1 else model
        trainer, run = Trainer(spread, dtype, plan.run.loss_scaling), plan.run
        if saved:
            folder.resume(saved, trainer)
            was = saved.plan.run
            log.info(f"Resuming after step {trainer.steps}.")
            if steps < trainer.steps:
                log.warning(f"It is past step {steps} already. --steps is the step to stop at: give a later one.")
                steps = trainer.steps
            if (was.precision, was.backend) != (run.precision, run.backend):
                log.info(f"Until now it had precision {was.precision} and backend {was.backend}.")
        examples = [selection.examples[i] for i in selection.training]
        if trainer.steps < steps:
            world.each(lambda: _check_memory(trainer, examples, choice, dap, rank.neighbours))
        if is_void:
            folder.clear()
        if world.any(not saved or plan != saved.plan)[0]:  # Each rank may have its own paths.
            folder.save(trainer, run)
        world.first(lambda: folder.describe(plan, steps, selection.lines(), notes))
        if trainer.steps > 0 or steps == 0:
            folder.save_weights(trainer)
        log.info(told)
        if "train.schedule" in request.given:
            _check_schedule(plan.config.train, steps)

        own_examples = (steps - trainer.steps) * run.batch_size * dap // world.size
        workers = usual_workers(place, own_examples, world.size) if workers is None else workers
        order = Order(examples, run.seed, selection.weights)
        held_out = [selection.examples[i] for i in selection.scored]
        with nullcontext() if world.rank else closing(Records(folder, trainer.steps)) as records:
            Loop(trainer, run, order, held_out, folder, records, workers).until(steps, rank.report)
    return folder.weights


def _data(
    data: Path,
    out: Path,
    plan: Plan,
    steps: int,
    saved: Saved | None,
    folder: RunFolder,
    workers: int | None,
    accepts: bool,
) -> tuple[Plan, Selection, list[str]]:
    """-> the plan with the digest of its data, which all ranks and the saved run share; the examples; the notes."""
    world = folder.world
    listed = world.first(folder.listed) if saved and saved.steps else {}
    with index_of(data, workers) as index:
        dataset, selection = gather(
            data, out, plan, index, {name: x.get("use", "training") for name, x in listed.items()}
        )
    plan = plan._replace(run=replace(plan.run, data=dataset.fingerprint))
    for number, theirs in enumerate(everyone := world.gather((plan.run.data, plan, steps))):
        if theirs[::2] != everyone[0][::2] or changes(theirs[1], everyone[0][1], strictly=True):
            raise SettingError(f"Rank {number} has other data, weights or flags than rank 0. Give all the same.")
    if saved and saved.plan.run.data != plan.run.data:
        change = world.first(lambda: folder.change_of_data(selection.lines()))
        _check_changes(saved, {"data": change}, folder, accepts)
    _tell(dataset, selection, folder)
    return plan, selection, dataset.notes


def _check_changes(saved: Saved | None, differences: dict[str, str], folder: RunFolder, accepts: bool) -> None:
    if not (saved and differences):
        return
    told = f"This run began with {', '.join(differences.values())}."
    is_possible = not any(key in ("name", "weights", "multimer") or key.startswith("tuning.") for key in differences)
    if not (accepts and is_possible):
        cures = ["Resume it as it was", *["pass --accept-changes"] * is_possible]
        cures += [f"or start a new one in another folder, with --weights {folder.weights} to build on it"]
        raise InputError(saved.path, f"{told} {', '.join(cures)}.")
    log.warning(f"{told} From step {saved.steps + 1} it goes on as it is now.")


def _check_schedule(recipe: TrainConfig, steps: int) -> None:
    end = recipe.decay_start + recipe.decay_steps
    if recipe.schedule != "constant" and not recipe.decay_start < steps <= end:
        cure = "To move that, set train.decay_start and train.decay_steps."
        log.warning(f"The rate falls from step {recipe.decay_start} to {end}, but the run ends at {steps}. {cure}")


def _model(plan: Plan, is_saved: bool, read: Callable[[str], AlphaFold], device: torch.device) -> AlphaFold:
    config, run = plan
    if is_saved:
        model = AlphaFold.outline(config).to_empty(device=device)
    elif run.start:
        model = read(run.start).with_config(config, run.start).to(device)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            model = AlphaFold(config).to(device)
    (tuning := run.tuning).check()
    if tuning.lora_rank:
        if not run.weights:
            raise SettingError(
                "LoRA adapts weights that are trained already. Give --weights, or leave out --lora-rank."
            )
        add_lora(model, tuning.lora_targets, tuning.lora_rank, tuning.lora_scale, run.seed)
    freeze(model, tuning.freeze)
    freeze(model, tuning.unfreeze, frozen=False)
    if not any(x.requires_grad for x in model.parameters()):
        raise SettingError("Every parameter is frozen, so there is nothing to train. Freeze less, or give --unfreeze.")
    return accelerate(model, run.backend)


def _described(model: AlphaFold, plan: Plan, choice: Choice, dtype: torch.dtype) -> str:
    count, trained = (sum(x.numel() for x in model.parameters() if x.requires_grad >= least) for least in (0, 1))
    size = f"{count:,} parameters" + f", of which {trained:,} learn" * (trained < count)
    return (
        f"{'Fine-tuning' if plan.run.weights else 'Training'} {plan.config.name} ({size}) on {choice} in "
        f"{str(dtype).removeprefix('torch.')}. Learning rate: {plan.config.train.learning_rate:g}. "
        f"Device: {model.device}."
    )


def _tell(dataset: TrainingSet, selection: Selection, folder: RunFolder) -> None:
    for note in dataset.notes[:_MOST_NOTES]:
        log.warning(note)
    if len(dataset.notes) > _MOST_NOTES:
        log.warning(f"... and {len(dataset.notes) - _MOST_NOTES:,} more notes, which are in {folder.listing}.")
    if left := sum(not x.is_used for x in dataset.chains):
        log.warning(f"Chains that are left out: {left:,} of {len(dataset.chains):,}. `foldspeed check` lists each.")
    for line in selection.told():
        log.info(line)


def _check_memory(trainer: Trainer, examples: Sequence[Example], choice: Choice, dap: int, neighbours: int) -> None:
    config, sizes, device = trainer.model.config, trainer.model.config.features, trainer.model.device

    def size_of(example: Example) -> tuple[int, int, int]:
        rows = sum(x.alignment.depth if x.alignment else 1 for x in example.members)
        templates = sizes.templates if config.multimer else min(sizes.templates, len(example.members[0].templates))
        return min(example.residues, sizes.crop), min(rows, sizes.clusters + sizes.extra_rows), templates

    of_size = functools.partial(Footprint, config, choice.backend, trainer.dtype, on_gpu=device.type != "cpu", dap=dap)
    longest = {(size := size_of(x))[1:]: (size, x) for x in sorted(examples, key=lambda x: x.residues)}
    needs = {of_size(*size, sizes.most_drawn, True): example for size, example in longest.values()}
    largest, gradients = max(needs, key=Footprint.total), sum(x.nbytes for x in trainer.trained.values())
    if shortfall := largest.shortfall(available(device) / neighbours - gradients, "Give a smaller --crop or --max-seq"):
        raise InputError(needs[largest].structure, f"A step on {needs[largest].name} does not fit. {shortfall}")
