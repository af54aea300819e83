"""Plots of a job: how well its alignment covers it, and how sure the models are."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foldspeed import extras
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import GAP

_MOST_MODELS, _MOST_PIXELS = 5, 1000


class Shown(NamedTuple):
    """A prediction, with its row of the batch's table."""

    row: Mapping[str, Any]
    chains: Sequence[Chain]
    plddt: np.ndarray
    pae: np.ndarray | None


def can_plot() -> bool:
    return extras.has("plot")


def thinned(x: np.ndarray, most: int = _MOST_PIXELS) -> np.ndarray:
    return x[:: -(-x.shape[0] // most), :: -(-x.shape[1] // most)]


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=120, layout="constrained")


def _borders(lengths: Sequence[int]) -> np.ndarray:
    return np.cumsum(lengths)[:-1] + 0.5


def plot_coverage(path: Path, alignment: Alignment, lengths: Sequence[int]) -> None:
    rows, figure = alignment.rows, _figure(8, 4.5)
    axes, covered = figure.subplots(), rows != GAP
    has_chain = np.logical_or.reduceat(covered, np.cumsum([0, *lengths[:-1]]), axis=1)
    identity = (rows == rows[0]).sum(1) / np.maximum(1, has_chain @ np.array(lengths))
    order = np.lexsort((identity, *has_chain.T[::-1], has_chain.sum(1)))
    picture = np.where(thinned(covered[order]), thinned(identity[order, None]), np.nan)
    extent = 0.5, rows.shape[1] + 0.5, 0, len(rows)
    style = {"aspect": "auto", "cmap": "viridis", "origin": "lower", "interpolation": "nearest"}
    figure.colorbar(axes.imshow(picture, vmin=0, vmax=1, extent=extent, **style), label="Identity to the query")
    axes.plot(np.arange(1, rows.shape[1] + 1), covered.sum(0), color="black", linewidth=1)
    axes.vlines(_borders(lengths), 0, len(rows), color="black", linewidth=1)
    axes.set(title="Coverage of the alignment", xlabel="Residue", ylabel="Sequences")
    figure.savefig(path)


def plot_plddt(path: Path, ranked: Sequence[Shown]) -> None:
    axes = (figure := _figure(8, 4.5)).subplots()
    for rank, x in enumerate(ranked[:_MOST_MODELS], 1):
        axes.plot(np.arange(1, len(x.plddt) + 1), x.plddt, label=f"rank {rank}", zorder=10 - rank, linewidth=1.2)
    axes.vlines(_borders([len(x.sequence) for x in ranked[0].chains]), 0, 100, color="black", linewidth=1)
    axes.set(title="Confidence in each residue", xlabel="Residue", ylabel="pLDDT", ylim=(0, 100))
    axes.margins(x=0)
    axes.legend(frameon=False)
    figure.savefig(path)


def plot_pae(path: Path, ranked: Sequence[Shown]) -> None:
    errors = [x.pae for x in ranked[:_MOST_MODELS] if x.pae is not None]
    figure, n = _figure(1.2 + 3 * len(errors), 3.4), len(errors[0])
    grid, borders = (
        figure.subplots(1, len(errors), squeeze=False)[0],
        _borders([len(x.sequence) for x in ranked[0].chains]),
    )
    for rank, (axes, pae) in enumerate(zip(grid, errors, strict=True), 1):
        picture = axes.imshow(thinned(pae), cmap="Greens_r", vmin=0, vmax=31.75, extent=(0.5, n + 0.5, n + 0.5, 0.5))
        for draw in (axes.hlines, axes.vlines):
            draw(borders, 0.5, n + 0.5, color="black", linewidth=1)
        axes.set(title=f"rank {rank}", xlabel="Scored residue", ylabel="Aligned residue" * (rank == 1))
    figure.colorbar(picture, ax=grid, label="Expected error, Å")
    figure.savefig(path)
