"""A job's files, under ColabFold's names and keys."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from foldspeed.data import write_pdb
from foldspeed.files import atomic, write_text
from foldspeed.predict.folding import Prediction


class Results:
    """`JOB_unrelaxed_TAG.pdb` and `JOB_scores_TAG.json`, where the tag names the model and the seed."""

    def __init__(self, out: Path, job: str, model: str, seed: int) -> None:
        if released := re.fullmatch(r"(model_\d)(_ptm)?", model):
            model = f"alphafold2{released[2] or ''}_{released[1]}"
        tag = f"rank_001_{re.sub(r'[^A-Za-z0-9_.-]', '_', model)[:40]}_seed_{seed:03d}"
        self.job = job
        self.structure, self.scores = out / f"{job}_unrelaxed_{tag}.pdb", out / f"{job}_scores_{tag}.json"

    def would_replace_another(self, inputs: str) -> bool:
        """Whether these files hold a prediction that was made from something other than `inputs`, a digest."""
        try:
            return json.loads(self.scores.read_bytes())["inputs_sha256"] != inputs
        except FileNotFoundError:
            return self.structure.exists()
        except (KeyError, TypeError, ValueError):
            return True

    def write(self, prediction: Prediction, inputs: str) -> Prediction:
        scores: dict[str, Any] = {"plddt": prediction.plddt.astype(float).round(2).tolist()}
        if prediction.pae is not None and prediction.ptm is not None:
            pae = prediction.pae.astype(float)
            scores |= {"max_pae": pae.max(), "pae": pae.round(2).tolist(), "ptm": round(prediction.ptm, 2)}
        # In this order a crash never leaves a structure without its own scores.
        with atomic(self.structure) as partial:
            write_pdb(partial, prediction.chain, prediction.plddt)
            self.structure.unlink(missing_ok=True)
            write_text(self.scores, json.dumps(scores | {"inputs_sha256": inputs}))
        return replace(prediction, name=self.job, structure_path=self.structure, scores_path=self.scores)
