"""A prediction's scores as JSON under ColabFold's keys, and as a row of the batch's table."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from foldspeed.data.tables import SUMMARY_COLUMNS
from foldspeed.predict.folding import Prediction
from foldspeed.protein.records import Chain

LARGEST_ERROR = 31.75  # Å: the middle of the last bin.


def _rounded(x: Any, digits: int = 2) -> Any:
    return np.asarray(x, float).round(digits).tolist()


def _pairs(chains: Sequence[Chain]) -> dict[str, tuple[int, int]]:
    return {f"{chains[a].id}-{chains[b].id}": (a, b) for a, b in itertools.combinations(range(len(chains)), 2)}


def scores_json(x: Prediction) -> str:
    scores = {"plddt": _rounded(x.plddt)}
    if x.pae is not None:
        scores |= {"max_pae": float(x.pae.max()), "pae": _rounded(x.pae), "ptm": _rounded(x.ptm)}
    if x.chain_tm is not None and x.ipsae is not None:
        ends = np.cumsum([len(chain.sequence) for chain in x.chains])[:-1]
        ids, pairs = [chain.id for chain in x.chains], _pairs(x.chains)
        scores |= {
            "iptm": _rounded(x.iptm),
            "per_chain_plddt": dict(zip(ids, _rounded([part.mean() for part in np.split(x.plddt, ends)]), strict=True)),
            "per_chain_ptm": dict(zip(ids, _rounded(x.chain_tm.diagonal(), 3), strict=True)),
            "pairwise_iptm": {name: _rounded(x.chain_tm[pair], 3) for name, pair in pairs.items()},
            "pairwise_ipsae": {name: _rounded(x.ipsae[pair], 3) for name, pair in pairs.items()},
        }
    return json.dumps(scores)


def from_json(text: str | bytes, chains: Sequence[Chain], **more: Any) -> Prediction:
    """The inverse of `scores_json`, to its digits."""
    scores = json.loads(text)
    more |= {key: scores[key] for key in ("ptm", "iptm") if key in scores}
    more |= {key: np.array(scores[key], np.float32) for key in ("plddt", "pae") if key in scores}
    if "per_chain_ptm" in scores:
        more |= {"chain_tm": np.diag([*scores["per_chain_ptm"].values()]), "ipsae": np.zeros((len(chains),) * 2)}
        for name, (a, b) in _pairs(chains).items():
            for ours, key in (("chain_tm", "pairwise_iptm"), ("ipsae", "pairwise_ipsae")):
                more[ours][a, b] = more[ours][b, a] = scores[key][name]
    return Prediction(tuple(chains), **more)


def pae_of_colabfold(pae: np.ndarray) -> str:
    return json.dumps({"predicted_aligned_error": _rounded(pae), "max_predicted_aligned_error": float(pae.max())})


def pae_of_the_database(pae: np.ndarray) -> str:
    whole = pae.round().astype(int).tolist()
    return json.dumps([{"predicted_aligned_error": whole, "max_predicted_aligned_error": LARGEST_ERROR}])


def row_of(x: Prediction, job: str, rank: int, by: str, file: str) -> dict[str, Any]:
    best = None if x.ipsae is None else x.ipsae.max()
    figures = [
        _rounded(x.score(by)),
        _rounded(x.plddt.mean()),
        *(y if y is None else _rounded(y, 3) for y in (x.ptm, x.iptm, best)),
    ]
    return dict(
        zip(SUMMARY_COLUMNS, (job, rank, x.tag, *figures, len(x.chains), len(x.plddt), x.recycles, file), strict=True)
    )
