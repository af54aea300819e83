"""The course of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foldspeed.files import atomic

_POINTS = 200  # Steps are averaged in groups, down to about so many.
_Lines = Sequence[Mapping[str, Any]]


def plot_curves(
    path: Path, steps: _Lines, terms: Sequence[str], validations: _Lines, scores: Mapping[str, str]
) -> None:
    """`steps` has the `terms`, of which the first is the total. `validations` has `scores`, given with their titles."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13 if validations else 9, 4))
    total, parts, *held_out = figure.subplots(1, 3 if validations else 2)
    for number, term in enumerate(terms):
        points = np.array([(x["step"], x[term]) for x in steps if x.get(term)]).reshape(-1, 2)
        if len(points):
            means = np.array([x.mean(0) for x in np.array_split(points, min(len(points), _POINTS))])
            (parts if number else total).plot(*means.T, label=term, linestyle="-" if number <= 10 else "--")
    total.set(title="loss", xlabel="step")
    parts.set(title="its terms, unweighted", xlabel="step", yscale="log" if parts.lines else "linear")
    for axes in held_out:
        far = axes.twinx()
        for number, (name, title) in enumerate(scores.items()):
            if points_of := [(x["step"], x[name]) for x in validations if name in x]:
                (far if name == "rmsd" else axes).plot(*zip(*points_of, strict=True), f"C{number}.-", label=title)
        axes.set(title="validation", xlabel="step", ylim=(0, 1))
        far.set_ylabel("RMSD, Å", color=f"C{list(scores).index('rmsd')}")
        far.set_ylim(bottom=0)
    for axes in (parts, *held_out):
        if axes.lines:
            axes.legend(
                fontsize="x-small", ncols=2, loc="lower left" if axes is parts else "upper left", framealpha=0.6
            )
    figure.subplots_adjust(left=0.05, right=0.94, bottom=0.13, top=0.91)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
