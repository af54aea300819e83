"""One job through every model and seed, and the files that come of it."""

import itertools
import json
import logging
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from foldspeed import report
from foldspeed.data import Templates, write_structure
from foldspeed.data.writing import MoreAtoms, fits_pdb
from foldspeed.errors import FoldspeedError
from foldspeed.files import write_text
from foldspeed.model import AlphaFold
from foldspeed.predict.folder import Folder
from foldspeed.predict.folding import Prediction, Query, fold
from foldspeed.predict.models import features_for, tag_of
from foldspeed.predict.relaxing import relax, violating
from foldspeed.predict.results import ranked_name
from foldspeed.predict.scores import pae_of_colabfold, pae_of_the_database, row_of, scores_json
from foldspeed.predict.settings import Settings


@dataclass
class Ranking:
    """`stage` is where the files go. Ranks that only help with the job have none."""

    job: str
    query: Query
    settings: Settings
    folder: Folder
    stage: Path | None
    not_relaxed: list[FoldspeedError] = field(default_factory=list)

    def fold(self, models: Sequence[AlphaFold], dtype: torch.dtype) -> list[Prediction]:
        """Best first. Their files have rank 0 in their names until `write` is called."""
        settings, found = self.settings, []
        wanted = {"single": settings.save_single_representations, "pair": settings.save_pair_representations}
        keep = [name for name, is_wanted in wanted.items() if is_wanted or settings.save_all]
        seeds = range(settings.random_seed, settings.random_seed + settings.num_seeds)
        for seed, model in itertools.product(seeds, models):
            tag, started = f"{tag_of(model.config)}_seed_{seed:03d}", time.monotonic()

            def on_pass(x: Prediction, tag: str = tag) -> bool:
                self.folder.say(f"{tag} recycle={x.recycles} {x}{'' if x.change is None else f' tol={x.change:.3g}'}")
                if settings.save_recycles:
                    try:
                        self._structure(x, "unrelaxed", 0, tag, f"r{x.recycles}.", only_one=True)
                    except FoldspeedError as error:  # Ranks that share the job would wait for this one.
                        self.folder.say(str(error), logging.WARNING)
                return x.score(settings.rank) > settings.stop_at_score

            config = features_for(model.config, settings, any(self.query.templates))
            more: dict[str, Any] = {"seed": seed, "dtype": dtype, "ensemble": settings.num_ensemble, "keep": keep}
            x = replace(fold(model, self.query, config, on_pass=on_pass, **more), tag=tag)
            self.folder.say(f"{tag} took {time.monotonic() - started:.1f}s ({x.recycles} recycles)")
            self._arrays(x, [name for name, is_wanted in wanted.items() if is_wanted])
            found.append(replace(x, representations={}))
            is_enough = torch.tensor([float(x.score(settings.rank) > settings.stop_at_score)], device=model.device)
            if model.shards.gather(is_enough, 0, model.shards.size)[0]:
                break
        return sorted(found, key=lambda x: -x.score(settings.rank))

    def write(self, ranked: Sequence[Prediction], templates: Sequence[Templates]) -> list[dict[str, Any]]:
        """-> the job's rows of the table."""
        assert self.stage
        stage, job, best, by, rows = self.stage, self.job, ranked[0], self.settings.rank, []
        by = best.metric(by)
        if self.settings.rank not in ("auto", by):
            self.folder.say(f"{job} has no {self.settings.rank} score, so it is ranked by {by}.", logging.WARNING)
        self.folder.say(f"reranking models by '{by}' metric")
        for rank, x in enumerate(ranked, 1):
            self.folder.say(f"rank_{rank:03d}_{x.tag} {x}")
            for path in [y for y in stage.iterdir() if f"_rank_000_{x.tag}." in y.name[len(job) :]]:
                path.rename(stage / (job + path.name[len(job) :].replace("_rank_000_", f"_rank_{rank:03d}_", 1)))
            write_text(stage / ranked_name(job, "scores", rank, x.tag, "json"), scores_json(x))
            name = self._structure(x, "unrelaxed", rank, x.tag)
            try:
                name = self._relaxed(x, rank) if rank <= self.settings.relaxed else name
            except FoldspeedError as error:
                self.not_relaxed.append(error)
            rows.append(row_of(x, job, rank, by, name))
        if best.pae is not None:
            write_text(stage / f"{job}_predicted_aligned_error_v1.json", pae_of_colabfold(best.pae))
            write_text(stage / f"{job}_pae_afdb.json", pae_of_the_database(best.pae))
        if any(x.used or x.passed_over for x in templates):
            names = {x.id: templates[i].names for x, i in zip(best.chains, self.query.order, strict=True)}
            write_text(stage / f"{job}_template_domain_names.json", json.dumps(names))
        shown = [report.Shown(row, x.chains, x.plddt, x.pae) for row, x in zip(rows, ranked, strict=True)]
        report.write_page(stage / f"{job}.html", job, shown)
        if report.can_plot():
            report.plot_coverage(
                stage / f"{job}_coverage.png", self.query.merged(len(best.chains) > 1), self.query.lengths
            )
            report.plot_plddt(stage / f"{job}_plddt.png", shown)
            if best.pae is not None:
                report.plot_pae(stage / f"{job}_pae.png", shown)
        return rows

    def _relaxed(self, x: Prediction, rank: int) -> str:
        started, (chains, more) = time.monotonic(), relax(x.chains, self.settings)
        self.folder.say(f"Relaxation took {time.monotonic() - started:.1f}s")
        if left := int(violating(chains).sum()):
            self.folder.say(f"{self.job}, rank {rank}: {left} residues still have violations.", logging.WARNING)
        return self._structure(replace(x, chains=tuple(chains)), "relaxed", rank, x.tag, more=more)

    def _structure(
        self,
        x: Prediction,
        kind: str,
        rank: int,
        tag: str,
        infix: str = "",
        only_one: bool = False,
        more: MoreAtoms | None = None,
    ) -> str:
        """-> the name of the PDB file, or of the mmCIF file if only that can hold it."""
        formats = ["pdb", "cif"] if fits_pdb(x.chains, more) else ["cif"]
        if rank == 1 and len(formats) == 1:
            self.folder.say(
                f"{self.job} is too large for the PDB format, and is written only as mmCIF.", logging.WARNING
            )
        names = [ranked_name(self.job, kind, rank, tag, infix + each) for each in formats[: 1 if only_one else 2]]
        for name in names:
            if self.stage:
                write_structure(self.stage / name, x.chains, x.plddt, more)
        return names[0]

    def _arrays(self, x: Prediction, names: Sequence[str]) -> None:
        if not self.stage:
            return
        for name in names:
            np.save(self.stage / ranked_name(self.job, f"{name}_repr", 0, x.tag, "npy"), x.representations[name])
        if self.settings.save_all:
            atoms = {"final_atom_positions": x.chain.positions, "final_atom_mask": x.chain.mask}
            arrays: dict[str, Any] = {"plddt": x.plddt, "predicted_aligned_error": x.pae, "ptm": x.ptm, "iptm": x.iptm}
            arrays |= {"structure_module": atoms, "representations": x.representations}
            arrays |= {"mean_plddt": float(x.plddt.mean()), "ranking_confidence": x.score(self.settings.rank)}
            with (self.stage / ranked_name(self.job, "all", 0, x.tag, "pickle")).open("wb") as file:
                pickle.dump({key: value for key, value in arrays.items() if value is not None}, file)
