"""One job through one model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foldspeed.config import FeatureConfig
from foldspeed.data.writing import chain_ids
from foldspeed.features import Batch, complex_features, to_device
from foldspeed.features.alignments import unique_rows
from foldspeed.features.chains import joined, query_features, side_by_side, template_features
from foldspeed.features.examples import msa_samples
from foldspeed.features.pairing import merge
from foldspeed.model import AlphaFold
from foldspeed.ops import autocast
from foldspeed.protein.confidence import chain_scores, ipsae
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ATOM_INDEX, decode
from foldspeed.protein.scores import distances
from foldspeed.protein.tables import tables


@dataclass(frozen=True, eq=False)
class Query:
    """By distinct protein. `order` has the protein of each chain, and `guess` runs through all chains."""

    alignments: Sequence[Alignment]
    order: Sequence[int] = (0,)
    paired: Sequence[Alignment] | None = None
    templates: Sequence[Sequence[Chain]] = ()
    guess: np.ndarray | None = None

    @property
    def lengths(self) -> list[int]:
        return [self.alignments[protein].rows.shape[1] for protein in self.order]

    def merged(self, multimer: bool = True) -> Alignment:
        if len(self.order) == 1 and not multimer:
            return unique_rows(self.alignments[0])
        return merge(self.alignments, self.paired, self.order, copies_apart=not multimer)[0]


@dataclass(frozen=True, eq=False)
class Prediction:
    """Arrays over n run through all chains in order."""

    chains: tuple[Chain, ...]
    plddt: np.ndarray  # [n], from 0 to 100
    pae: np.ndarray | None = None  # [n, n], in Å. This and all the TM-scores need a pTM head.
    ptm: float | None = None
    iptm: float | None = None  # This and the next two are of complexes only.
    chain_tm: np.ndarray | None = None  # [chains, chains]: each chain's pTM on the diagonal, each pair's ipTM off it
    ipsae: np.ndarray | None = None  # [chains, chains]
    recycles: int = 0
    change: float | None = None  # Å: how far the distances between Cα atoms moved in the last pass
    representations: dict[str, np.ndarray] = field(default_factory=dict)
    tag: str = ""  # This and the rest are set by `predict`.
    name: str = ""
    structure_path: Path | None = None
    scores_path: Path | None = None
    others: tuple["Prediction", ...] = ()  # The job's lower ranks, in order.

    @property
    def chain(self) -> Chain:
        """All chains as one."""
        return joined(self.chains)

    def metric(self, by: str) -> str:
        """What ranks it: `by`, or where the weights or the job lack what that needs, the nearest that there is."""
        if self.ptm is None or by == "plddt" or (by == "auto" and self.iptm is None):
            return "plddt"
        return "ptm" if self.iptm is None else "multimer" if by == "auto" else by

    def score(self, by: str) -> float:
        """From 0 to 100, by that `metric`."""
        if (by := self.metric(by)) == "plddt" or self.ptm is None:
            return float(self.plddt.mean())
        iptm = self.iptm or 0.0
        return 100 * {"ptm": self.ptm, "iptm": iptm}.get(by, 0.8 * iptm + 0.2 * self.ptm)

    def __str__(self) -> str:
        figures = {"pLDDT": self.plddt.mean(), "pTM": self.ptm, "ipTM": self.iptm}
        return " ".join(f"{name}={x:.3g}" for name, x in figures.items() if x is not None)


def fold(
    model: AlphaFold,
    query: Query,
    config: FeatureConfig | None = None,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    ensemble: int = 1,
    keep: Sequence[str] = (),
    on_pass: Callable[[Prediction], bool | None] = lambda _: False,
) -> Prediction:
    """Recycle on the model's device until the structure settles, the recycles run out or `on_pass` gives true.

    `keep` names the representations to hand back: "single", "pair" or both.
    """
    config, shards, found = config or model.config.features, model.shards, None
    guess = None if query.guess is None else torch.from_numpy(query.guess).to(model.device)
    passes = model.recycle(_passes(model, query, config, seed, ensemble), guess)
    while True:
        with autocast(dtype, model.device):
            out = {key: x for key, x in next(passes).items() if key != "pair" or key in keep}
        out |= {key: shards.gather(out[key], 0, len(out["plddt"])) for key in ("pae", "pair") if key in out}
        found = _prediction(query, to_device(out, "cpu"), keep, found)
        del out
        has_settled = found.change is not None and found.change < config.tolerance
        is_done = bool(on_pass(found)) or has_settled or found.recycles >= config.recycles
        # Ranks that share the job must not differ on this by a rounding.
        if shards.gather(torch.tensor([float(is_done)], device=model.device), 0, shards.size)[0]:
            return found


def _passes(model: AlphaFold, query: Query, config: FeatureConfig, seed: int, ensemble: int) -> Iterator[list[Batch]]:
    multimer, order = model.config.multimer, query.order
    alignment, lengths = query.merged(multimer), [x.rows.shape[1] for x in query.alignments]
    is_plain = len(order) == 1 and not multimer
    fixed = (
        query_features(alignment.rows[0]) if is_plain else complex_features(lengths, order, alignment.rows[0], multimer)
    )
    if model.templates is not None:
        each = [query.templates[protein] if query.templates else () for protein in order]
        slots = config.templates if multimer else min(config.templates, max(map(len, each)))
        fixed |= template_features(side_by_side(each, query.lengths, slots, "A" if multimer else "-"))
    fixed, samples = to_device(fixed, model.device), msa_samples(alignment, config, seed, multimer)
    dropout = np.random.default_rng(seed)
    while True:
        drawn = (next(samples) | {"dropout_seed": torch.tensor(dropout.integers(2**31))} for _ in range(ensemble))
        yield [fixed | to_device(x, model.device) for x in drawn]


def _prediction(query: Query, out: dict[str, Tensor], keep: Sequence[str], last: Prediction | None) -> Prediction:
    chains = []
    for protein, name, atoms in zip(query.order, chain_ids(), out["atom_positions"].split(query.lengths), strict=False):
        residues = query.alignments[protein].rows[0]
        exists = tables().atom37_exists[torch.from_numpy(residues.astype(np.int64))]
        chains.append(Chain(decode(residues), atoms.numpy(), exists.numpy(), name, resolution=0.0))
    more: dict[str, Any] = {"representations": {key: out[key].float().numpy().copy() for key in keep}}
    if last:
        before, after = (
            x[:, ATOM_INDEX["CA"]] for x in (torch.from_numpy(last.chain.positions), out["atom_positions"])
        )
        change = (distances(before, before) - distances(after, after)).square_().mean().sqrt()
        more |= {"recycles": last.recycles + 1, "change": float(change)}
    if "pae" in out:
        more |= {"pae": out["pae"].numpy(), "ptm": out["ptm"].item()}
    if "pae" in out and len(chains) > 1:
        numbers = torch.arange(len(chains)).repeat_interleave(torch.tensor(query.lengths))
        more |= {"iptm": out["iptm"].item(), "ipsae": ipsae(out["pae"], numbers).numpy()}
        more["chain_tm"] = chain_scores(out["error_counts"], numbers).numpy()
    return Prediction(tuple(chains), out["plddt"].numpy(), **more)
