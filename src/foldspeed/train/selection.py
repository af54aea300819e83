"""Which examples are held out, and how often each of the others is drawn."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldspeed.data import Example
from foldspeed.data.index import Index
from foldspeed.data.similarity import Roots, clusters
from foldspeed.errors import SettingError
from foldspeed.model.loss.classes import TRUSTED
from foldspeed.train.settings import DatasetSettings, Run, ValidationSettings

_USUAL_FRACTION = 0.1
_LENGTHS = (256, 512)  # Within these, the chance of an example grows with its length (Supplementary Methods 1.2.5).


@dataclass
class Selection:
    """`clusters` has those of each example's chains. The other lists hold numbers of examples."""

    examples: Sequence[Example]
    clusters: list[tuple[int, ...]]
    training: list[int]
    scored: list[int]
    weights: np.ndarray  # Of `training`.

    def lines(self) -> Iterator[dict[str, Any]]:
        uses = dict.fromkeys(self.training, "training") | dict.fromkeys(self.scored, "validation")
        for number, (x, own) in enumerate(zip(self.examples, self.clusters, strict=True)):
            digest = hashlib.sha256(x.content.encode()).hexdigest()[:16]
            yield {"name": x.name, "use": uses.get(number, "held out"), "clusters": own, "digest": digest}

    def told(self) -> Iterator[str]:
        used, held = [self.examples[i] for i in self.training], len(self.examples) - len(self.training)
        start = f"Examples: {len(used):,}. Their clusters: {len({self.clusters[i] for i in self.training}):,}."
        if held:
            yield f"{start} Held out for validation: {held:,}, of which {len(self.scored):,} are scored."
        else:
            yield f"{start} None is held out: for validation, give --validation-fraction."
        if unstated := sum(x.resolution is None for x in used):
            yield f"Examples that state no resolution, and do train the confidence heads: {unstated:,}."
        if others := sum(x.resolution is not None and not TRUSTED[0] <= x.resolution <= TRUSTED[1] for x in used):
            yield f"Examples that train no confidence head (NMR, predicted, over {TRUSTED[1]:g} Å): {others:,}."
        if predicted := [x.least_plddt for x in used if x.least_plddt is not None]:
            yield f"Predictions, whose residues with a pLDDT under {predicted[0]:g} are left out: {len(predicted):,}."


def select(examples: Sequence[Example], run: Run, index: Index, before: Mapping[str, str] | None = None) -> Selection:
    """`before` has the use that each example has had in this run. A cluster keeps its side, or else trains."""
    sequences, least = sorted({x.sequence for each in examples for x in each.members}), run.dataset.cluster_identity
    found = index.remembered("clusters", [str(least), *sequences], lambda: clusters(sequences, least))
    cluster_of = dict(zip(sequences, found, strict=True))
    own = [tuple(sorted({cluster_of[x.sequence] for x in each.members})) for each in examples]

    # Complexes tie their proteins' clusters together: no side may see a protein of the other's.
    roots, groups = Roots(len(sequences)), defaultdict(list)
    for pair in (pair for each in own for pair in itertools.pairwise(each)):
        roots.join(*pair)
    for number, each in enumerate(own):
        groups[sequences[roots.of(each[0])]].append(number)
    uses = [(before or {}).get(x.name) for x in examples]
    held = _held_out(groups, run.validation, least, uses)
    training = sorted({*range(len(examples))}.difference(*held))
    weights = _weights([examples[i] for i in training], [own[i] for i in training], run.dataset)
    return Selection(examples, own, training, _scored(examples, held, run.validation.examples), weights)


def _held_out(
    groups: dict[str, list[int]], settings: ValidationSettings, identity: float, uses: Sequence[str | None]
) -> list[list[int]]:
    """In an order that follows from each group's own first sequence, so that more data moves few across."""
    fraction, total, held = settings.fraction, sum(map(len, groups.values())), list[list[int]]()
    usual = min(int(_USUAL_FRACTION * len(groups)), settings.examples)
    wanted = usual if fraction is None else max(fraction > 0, round(fraction * len(groups)))
    room, left = max(0.5, fraction or 0) * total, total
    had = {name: {uses[i] for i in group} - {None} for name, group in groups.items()}
    for name in sorted(groups, key=lambda x: (not had[x], hashlib.sha256(f"{settings.seed} {x}".encode()).digest())):
        size = len(groups[name])
        if len(held) < wanted and size < left and "training" not in had[name] and (had[name] or size <= room):
            held.append(groups[name])
            room, left = room - size, left - size
    if fraction and not held:
        raise SettingError(
            f"Nothing can be held out: at {identity:.0%} identity the examples are all one cluster, or have been "
            "trained on. Give a higher --cluster-identity, or --validation-fraction 0."
        )
    return held


def _scored(examples: Sequence[Example], held: Sequence[Sequence[int]], most: int) -> list[int]:
    """One of each set of sequences, from the groups in turn. Experiments come before predictions."""
    turns = []
    for group in held:
        ordered = sorted(group, key=lambda i: (examples[i].least_plddt is not None, examples[i].resolution or 9))
        firsts: dict[tuple[str, ...], int] = {}
        for i in ordered:
            firsts.setdefault(tuple(x.sequence for x in examples[i].members), i)
        turns.append(firsts.values())
    found = [i for turn in itertools.zip_longest(*turns) for i in turn if i is not None]
    return sorted(sorted(found, key=lambda i: examples[i].least_plddt is not None)[:most])


def _weights(examples: Sequence[Example], kinds: Sequence[tuple[int, ...]], settings: DatasetSettings) -> np.ndarray:
    weights = np.ones(len(examples))
    if settings.sampling == "cluster":
        sizes = Counter(kinds)
        weights = np.clip([x.residues for x in examples], *_LENGTHS) / np.array([sizes[x] for x in kinds])
    if (share := settings.predicted_share) is not None:
        is_predicted = np.array([x.least_plddt is not None for x in examples])
        if is_predicted.all() or not is_predicted.any():
            raise SettingError(
                "dataset.predicted_share needs both predictions and experiments to train on. Leave it out."
            )
        weights *= np.where(
            is_predicted, share / weights[is_predicted].sum(), (1 - share) / weights[~is_predicted].sum()
        )
    return weights
