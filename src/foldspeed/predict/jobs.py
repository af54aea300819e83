"""A batch of jobs, from the user's files to a folder of results."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from foldspeed.data import Job, read_jobs, read_templates
from foldspeed.errors import FoldspeedError, InputError, SettingError, is_out_of_memory, raise_problems
from foldspeed.features import single_sequence
from foldspeed.files import digest, output_folder
from foldspeed.inject import accelerate
from foldspeed.memory import available
from foldspeed.model import AlphaFold, Footprint
from foldspeed.ops import choose, device_for, dtype_for
from foldspeed.parallel.axial import shard_layers
from foldspeed.parallel.launch import Rank, count_ranks, launch
from foldspeed.parallel.moves import GroupShards
from foldspeed.parallel.wrapper import check_plan
from foldspeed.predict.folding import Prediction, fold
from foldspeed.predict.results import Results
from foldspeed.protein.records import Alignment, Chain
from foldspeed.weights import find_weights

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]


class _Settings(NamedTuple):
    weights: Path
    templates: _Path | Sequence[_Path]
    num_recycle: int | None
    random_seed: int
    dtype: torch.dtype
    backend: str
    overwrite: bool


class _Work(NamedTuple):
    alignment: Alignment
    templates: list[Chain]
    results: Results
    inputs: str


def predict(
    input: _Path,
    out: _Path,
    weights: _Path,
    *,
    alignments: _Path | None = None,
    msa_mode: str | None = None,
    templates: _Path | Sequence[_Path] = (),
    num_recycle: int | None = None,
    random_seed: int = 0,
    precision: str = "auto",
    backend: str = "auto",
    device: str = "auto",
    devices: int = 1,
    overwrite: bool = False,
    on_job: Callable[[int, int], None] | None = None,
) -> list[Prediction]:
    """Fold each job of a FASTA file, an A3M file or a folder of them, and write its structure and scores to `out`.

    A FASTA record takes the alignment of its sequence from `alignments`, or none if `msa_mode` is "single_sequence".
    All input is checked before the first job, and so is the memory that each needs. If a job then fails, the others
    finish, and an error lists the failures. `on_job` is given the number of jobs done and the number in all.

    Several `devices` share the rows of each job, which makes room for longer chains. A failure then ends them all.
    """
    if msa_mode not in (None, "single_sequence"):
        raise SettingError(f"The only MSA mode is single_sequence, not {msa_mode!r}. Give alignments as A3M files.")
    if msa_mode and alignments is not None:
        raise SettingError("single_sequence would ignore the alignments. Give one or the other.")
    for name, value in (("number of recycles", num_recycle or 0), ("seed", random_seed)):
        if not 0 <= value < 2**63:
            raise SettingError(f"The {name} cannot be {value}. Give a whole number from 0 to 2**63 - 1.")
    place = device_for(device, backend)
    dtype = dtype_for(precision, backend, place)
    choose(backend, place, dtype)
    check_plan(count := count_ranks(devices))
    jobs = _read(input, alignments, msa_mode)
    settings = _Settings(find_weights(weights), templates, num_recycle, random_seed, dtype, backend, overwrite)
    return launch(partial(_predict, jobs, Path(out), settings), count, place, on_job)


def _predict(jobs: list[tuple[Job, Alignment]], out: Path, given: _Settings, rank: Rank) -> list[Prediction]:
    weights, templates, num_recycle, random_seed, dtype, backend, overwrite = given
    world, place, choice = rank.world, rank.device, choose(backend, rank.device, dtype)
    model = accelerate(AlphaFold.from_file(weights).to(place), backend)
    if world.size > 1:
        shard_layers(model, GroupShards(torch.distributed.group.WORLD))
    config = model.config
    if templates and config.templates is None:
        raise SettingError(f"{config.name} reads no templates. Leave them out, or use the weights of model 1 or 2.")
    if templates and model.templates is not None and not model.templates.output.weight.any():
        raise InputError(weights, "These weights were never trained with templates. Leave the templates out.")
    recycles = config.features.recycles if num_recycle is None else num_recycle
    settings = f"{digest(weights)} {recycles}"

    work, too_large, free = [], [], min(world.gather(available(place) / rank.neighbours))
    for job, alignment in jobs:
        laid = read_templates(templates, job.chains[0].sequence, config.features.templates)
        for line in (*laid.used, *laid.passed_over):
            log.info(f"{job.name}, template {line}")
        results = Results(out, job.name, config.name, random_seed)
        work.append(_Work(alignment, laid.chains, results, _digest(settings, alignment, laid.chains)))
        rows, residues = alignment.rows.shape
        sizes = residues, rows, len(laid.chains), recycles
        footprint = Footprint(config, choice.backend, dtype, *sizes, on_gpu=place.type != "cpu", dap=world.size)
        if shortfall := footprint.shortfall(free, "Fold its domains apart"):
            too_large.append(InputError(job.source, f"{job.name} does not fit. {shortfall}", job.line))
    if len(set(world.gather((out.name, random_seed, dtype, *((x.results.job, x.inputs) for x in work))))) > 1:
        raise SettingError("The ranks were given different jobs or flags. To let each work alone, pass --devices 1.")
    raise_problems(too_large)

    def check_folder() -> None:
        cure = "It is from other inputs or weights. Choose another folder, or pass --overwrite-existing-results."
        taken = [each.results for each in work if not overwrite and each.results.would_replace_another(each.inputs)]
        raise_problems([InputError(results.structure, cure) for results in taken])

    with world.first_holds(output_folder(out)):
        world.first(check_folder)
        log.info(
            f"Predicting with {config.name} on {choice} in {str(dtype).removeprefix('torch.')}. Jobs: {len(work)}. "
            f"Device: {place}.{f' Ranks: {world.size}.' * (world.size > 1)}"
        )
        predictions, failures = [], []
        for done, each in enumerate(work):
            rank.report(done, len(work))
            started = time.monotonic()
            try:
                folded = fold(model, each.alignment, each.templates, seed=random_seed, recycles=recycles, dtype=dtype)
                predictions.append(folded if world.rank else each.results.write(folded, each.inputs))
            except (FoldspeedError, MemoryError, RuntimeError) as error:
                halving = "--precision bf16 or " if dtype == torch.float32 else ""
                cure = f"out of memory. Fold its domains apart, or use {halving}a larger machine."
                failures.append(f"{each.results.job}: {cure if is_out_of_memory(error) else error}")
                if world.size > 1:  # The other ranks are in the middle of this job.
                    if is_out_of_memory(error):
                        raise FoldspeedError(failures[-1]) from error
                    raise
                log.warning(failures[-1])
            else:
                seconds = time.monotonic() - started
                ptm = "" if folded.ptm is None else f" pTM={folded.ptm:.3f}"
                log.info(f"{each.results.structure} pLDDT={folded.plddt.mean():.1f}{ptm} ({seconds:.1f} s)")
    if failures:
        raise FoldspeedError("\n".join([f"{len(failures)} of {len(work)} jobs failed:", *failures]))
    return predictions


def _read(input: _Path, alignments: _Path | None, msa_mode: str | None) -> list[tuple[Job, Alignment]]:
    found, jobs = read_jobs(input, alignments), []
    for job in found.jobs:
        (chain,) = job.chains
        if alignment := single_sequence(chain.sequence) if msa_mode else chain.alignment:
            jobs.append((job, alignment))
        else:
            choices = (
                f"{job.name} has no alignment. Give its A3M file as the input or with --alignments, or pass "
                "--msa-mode single_sequence to fold it alone, which is much less accurate."
            )
            found.problems.append(InputError(job.source, choices, job.line))
    raise_problems(found.problems)
    for note in found.notes:
        log.warning(note)
    return jobs


def _digest(settings: str, alignment: Alignment, templates: Sequence[Chain]) -> str:
    state = hashlib.sha256(f"{settings} {alignment.rows.shape} {[chain.sequence for chain in templates]}".encode())
    for array in (alignment.rows, alignment.deletions, *(chain.positions for chain in templates)):
        state.update(array.tobytes())
    return state.hexdigest()
