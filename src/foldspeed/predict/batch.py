"""A rank's work on a batch. Groups of `dap` ranks take the jobs in turn, and the first of each searches and writes."""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from foldspeed.data import Job
from foldspeed.data.a3m import a3m_text
from foldspeed.errors import FoldspeedError, InputError, SettingError, is_out_of_memory, raise_problems
from foldspeed.files import digest, output_folder, write_text
from foldspeed.inject import accelerate
from foldspeed.memory import available
from foldspeed.model import AlphaFold, Footprint
from foldspeed.ops import choose
from foldspeed.parallel.axial import shard_layers
from foldspeed.parallel.launch import Rank
from foldspeed.parallel.moves import GroupShards
from foldspeed.parallel.world import ALONE, World
from foldspeed.predict.folder import Folder
from foldspeed.predict.folding import Prediction
from foldspeed.predict.models import check_model, features_for
from foldspeed.predict.preparing import Sources, ahead
from foldspeed.predict.ranking import Ranking
from foldspeed.predict.results import Results, files_by_job
from foldspeed.predict.settings import Settings

_PATIENCE = timedelta(days=100)  # Groups do not end together. One that has died is noticed at once.
_SECONDS_BETWEEN_TABLES = 30


class Batch(NamedTuple):
    jobs: list[Job]
    turns: list[int]
    out: Path
    weights: dict[bool, list[Path]]  # By whether they are for complexes.
    settings: Settings
    dtype: torch.dtype
    keep_results: bool
    failures: list[str]
    notes: list[str]
    inputs: set[Path]


def run(batch: Batch, rank: Rank) -> list[Prediction]:
    settings, sources, (world, team) = batch.settings, Sources(batch.settings), _groups(rank, batch.settings.dap)
    loaded = {path: AlphaFold.from_file(path) for files in batch.weights.values() for path in files}
    models = {kind: [loaded[path] for path in files] for kind, files in batch.weights.items()}
    digests, results = {path: digest(path) for path in loaded}, []
    for job in batch.jobs:
        inputs = sources.digest(job, [digests[x] for x in batch.weights.get(len(job.order) > 1, ())])
        results.append(Results(batch.out, job.name, inputs))
    if len(set(world.gather((batch.out.name, batch.dtype, *((x.job, x.inputs) for x in results))))) > 1:
        raise SettingError("The ranks were given different jobs or flags. To let each work alone, pass --devices 1.")
    _check_models(batch, loaded, sources)
    _place(list(loaded.values()), rank, settings)
    _check_memory(batch, models, sources, rank, min(world.gather(available(rank.device) / rank.neighbours)))

    with world.first_holds(output_folder(batch.out)):
        folder, finished = Folder(batch.out, team.rank > 0), world.each(partial(_finished, batch, results))[0]
        world.first(lambda: _begin(batch, folder, rank, len(finished), any(x.config.multimer for x in loaded.values())))
        todo = [number for number in batch.turns if number not in finished]
        own = todo[world.rank // settings.dap :: world.size // settings.dap]
        try:
            outcomes = world.gather(_Worker(batch, rank, team, folder, sources, models).work(own, results))
        finally:
            if world.rank == 0 and not settings.msa_only:
                folder.summarise()
        found = {number: x for each in outcomes for number, x in each.items()}
        failures = [*batch.failures, *(x for _, x in sorted(found.items()) if isinstance(x, str))]
        world.first(lambda: folder.say("Done"))
    if failures:
        total = len(batch.jobs) + len(batch.failures)
        raise FoldspeedError("\n".join([f"{len(failures)} of {total} jobs failed:", *failures]))
    if not batch.keep_results or settings.msa_only:
        return []
    return [x if isinstance(x := found.get(i), Prediction) else results[i].read() for i in range(len(results))]


def _groups(rank: Rank, dap: int) -> tuple[World, World]:
    """All ranks, and those that share this one's jobs."""
    if (world := rank.world).size == 1:
        return world, world
    whole = replace(world, group=dist.new_group(backend="gloo", timeout=_PATIENCE))
    return whole, ALONE if dap == 1 else World(
        world.rank % dap, dap, dist.new_subgroups(dap, None, _PATIENCE, "gloo")[0]
    )


def _place(models: Sequence[AlphaFold], rank: Rank, settings: Settings) -> None:
    shards = GroupShards(dist.new_subgroups(settings.dap)[0]) if settings.dap > 1 else None
    for model in models:
        accelerate(model.to(rank.device), settings.backend).train(settings.use_dropout).heads.eval()
        if shards:
            shard_layers(model, shards)


def _check_models(batch: Batch, loaded: dict[Path, AlphaFold], sources: Sources) -> None:
    for is_complex, files in batch.weights.items():
        for path in files:
            check_model(path, loaded[path].config, is_complex, batch.settings)
        if any(sources.may_have_templates(job) for job in batch.jobs if (len(job.order) > 1) == is_complex):
            embedders = [x for path in files if (x := loaded[path].templates) is not None]
            if not embedders:
                name = loaded[files[0]].config.name
                raise SettingError(f"{name} reads no templates. Leave them out, or use the weights of model 1 or 2.")
            if not all(x.output.weight.any() for x in embedders):
                raise InputError(files[0], "These weights were never trained with templates. Leave the templates out.")


def _check_memory(batch: Batch, models: dict[bool, list[AlphaFold]], sources: Sources, rank: Rank, free: float) -> None:
    settings, backend, problems = batch.settings, choose(batch.settings.backend, rank.device, batch.dtype).backend, []
    for job in batch.jobs if models else ():
        config = models[len(job.order) > 1][0].config
        config = replace(config, features=features_for(config, settings, False))
        rows = 1 if settings.msa_mode == "single_sequence" else sum(x.depth or 10**6 for x in job.chains)
        templates = config.features.templates * (config.multimer or sources.may_have_templates(job))
        recycles = min(1, config.features.recycles)  # Each pass's features are made in turn.
        sizes = job.residues, rows, templates, recycles
        footprint = Footprint(config, backend, batch.dtype, *sizes, on_gpu=rank.device.type != "cpu", dap=settings.dap)
        if shortfall := footprint.shortfall(free, "Fold its domains apart"):
            problems.append(InputError(job.source, f"{job.name} does not fit. {shortfall}", job.line))
    raise_problems(problems)


def _finished(batch: Batch, results: Sequence[Results]) -> set[int]:
    there, finished, problems = files_by_job(batch.out), set(), []
    for number, x in enumerate(() if batch.settings.msa_only else results):
        try:
            if x.is_finished(there.get(x.job, []), batch.settings.overwrite):
                finished.add(number)
        except InputError as problem:
            problems.append(problem)
    raise_problems(problems)
    return finished


def _begin(batch: Batch, folder: Folder, rank: Rank, finished: int, has_multimer: bool) -> None:
    folder.describe(batch.settings, len(batch.jobs), has_multimer)
    choice, ranks = choose(batch.settings.backend, rank.device, batch.dtype), rank.world.size
    names = ", ".join(dict.fromkeys(path.stem for files in batch.weights.values() for path in files))
    if names:
        where = f"on {choice} in {str(batch.dtype).removeprefix('torch.')}. Device: {rank.device}."
        folder.say(f"Predicting with {names} {where}{f' Ranks: {ranks}.' * (ranks > 1)}")
    folder.say(f"Jobs: {len(batch.jobs)}{f', of which {finished} are finished and are skipped' * (finished > 0)}.")
    for note in batch.notes:
        folder.write(note)
    for failure in batch.failures:
        folder.say(failure, logging.WARNING)


class _Worker(NamedTuple):
    batch: Batch
    rank: Rank
    team: World
    folder: Folder
    sources: Sources
    models: dict[bool, list[AlphaFold]]

    def work(self, numbers: Sequence[int], results: Sequence[Results]) -> dict[int, Prediction | str]:
        """-> by job, its best prediction or why it failed."""
        jobs, outcomes = [self.batch.jobs[number] for number in numbers], dict[int, Prediction | str]()
        costs = [job.residues**2 * (1 + job.residues / 1000) for job in jobs]  # The triangles' share grows.
        spent, left, started = 0.0, sum(costs), time.monotonic()
        tabled = started
        tasks = (partial(self.sources.query, job) if self.team.rank == 0 else dict for job in jobs)
        for done, (number, job, prepared) in enumerate(zip(numbers, jobs, ahead(tasks), strict=True)):
            self.rank.report(done, len(jobs))
            ahead_of_us = f"; about {_duration((time.monotonic() - started) * left / spent)} left" if spent else ""
            self.folder.say(f"Query {done + 1}/{len(jobs)}: {job.name} (length {job.residues}){ahead_of_us}")
            try:
                if (best := self._fold(job, results[number], prepared)) and self.batch.keep_results:
                    outcomes[number] = best
            except (FoldspeedError, MemoryError, RuntimeError) as error:
                halving = "--precision bf16 or " if self.batch.dtype == torch.float32 else ""
                cure = f"out of memory. Fold its domains apart, or use {halving}a larger machine."
                outcomes[number] = failure = f"{job.name}: {cure if is_out_of_memory(error) else error}"
                if self.team.size > 1 and not isinstance(error, FoldspeedError):  # The others are in mid-pass.
                    if is_out_of_memory(error):
                        raise FoldspeedError(failure) from error
                    raise
                self.folder.say(failure, logging.WARNING)
            spent, left = spent + costs[done], left - costs[done]
            if self.rank.world.rank == 0 and self.models and time.monotonic() - tabled > _SECONDS_BETWEEN_TABLES:
                self.folder.summarise()
                tabled = time.monotonic()
        if jobs:
            self.rank.report(len(jobs), len(jobs))
        return {} if self.team.rank else outcomes

    def _fold(self, job: Job, results: Results, prepared: Any) -> Prediction | None:
        settings = self.batch.settings

        def ready() -> Any:
            query, chains, templates = prepared.result()
            for number, x in enumerate(templates, 1):
                for line in (*x.used, *x.passed_over):
                    self.folder.say(f"{job.name}{f', protein {number}' * (len(templates) > 1)}, templates: {line}")
            pairs = f", and {len(query.paired[0].rows) - 1} are paired" if query.paired else ""
            self.folder.say(f"{job.name}: rows of the alignment are {' + '.join(str(x.depth) for x in chains)}{pairs}.")
            text = a3m_text(chains)
            return (
                query,
                text if results.check_alignment(text, self.batch.inputs, settings.overwrite) else None,
                templates,
            )

        query, text, templates = self.team.first(ready)
        if settings.msa_only:
            if text and self.team.rank == 0:
                write_text(self.batch.out / f"{job.name}.a3m", text)
            return None
        with nullcontext() if self.team.rank else results.staging() as stage:
            ranking = Ranking(job.name, query, settings, self.folder, stage)
            ranked = ranking.fold(self.models[len(job.order) > 1], self.batch.dtype)
            if stage is None:
                return None
            rows = ranking.write(ranked, templates)
            if text:
                write_text(stage / f"{job.name}.a3m", text)
            results.publish(stage, rows, settings.zip)
        if ranking.not_relaxed:
            raise FoldspeedError(f"{ranking.not_relaxed[0]} Its unrelaxed structures are written.")
        return results.named(ranked, rows)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
