"""A job's page: one file that needs no network, with a 3D view, the confidence and the scores."""

import base64
import html
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foldspeed.files import write_text
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.report.confidence import Shown, thinned

_MOST_MODELS, _PAE_PIXELS = 25, 400


def write_page(path: Path, job: str, ranked: Sequence[Shown]) -> None:
    chains = [{"id": x.id, "sequence": x.sequence} for x in ranked[0].chains]
    data = json.dumps({"chains": chains, "models": [_model(x) for x in ranked[:_MOST_MODELS]]}, separators=(",", ":"))
    parts = {"TITLE": html.escape(job), "DATA": data.replace("<", "\\u003c"), "SCRIPT": _beside("page.js")}
    write_text(path, re.sub(r"@(TITLE|DATA|SCRIPT)@", lambda found: parts[found[1]], _beside("page.html")))


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _model(x: Shown) -> dict[str, Any]:
    alphas = np.concatenate([chain.positions[:, ATOM_INDEX["CA"]] for chain in x.chains])
    exists = np.concatenate([chain.mask[:, ATOM_INDEX["CA"]] for chain in x.chains]) > 0
    points = [
        point if is_there else None
        for point, is_there in zip(alphas.astype(float).round(1).tolist(), exists, strict=True)
    ]
    # A byte holds an error in eighths of an ångström.
    pae = (
        None
        if x.pae is None
        else base64.b64encode((thinned(x.pae, _PAE_PIXELS) * 8).astype(np.uint8).tobytes()).decode()
    )
    return {"row": dict(x.row), "points": points, "plddt": x.plddt.astype(float).round(1).tolist(), "pae": pae}
