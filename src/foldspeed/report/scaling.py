"""Time and memory against the length of the chain."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from foldspeed import extras
from foldspeed.errors import SettingError
from foldspeed.files import atomic

_KINDS = (".png", ".svg", ".pdf")


def check_picture(path: Path) -> None:
    """Raise now what drawing would raise after the work is done."""
    extras.need("plot", "A plot")
    if path.suffix.lower() not in _KINDS:
        raise SettingError(f"{path}: The name of a plot must end in one of {', '.join(_KINDS)}.")


def plot_scaling(results: Iterable[Mapping[str, Any]], path: Path) -> None:
    """`results` are as in the JSON of `foldspeed bench`. Each subject has two rows of panels: time and memory."""
    check_picture(path)
    from matplotlib.figure import Figure

    results = list(results)
    several_counts = len({x["threads"] for x in results}) > 1
    panels: dict[tuple[str, str], dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for x in results:
        label = x["side"] + (f", threads: {x['threads']}" if several_counts else "")
        panels[x["subject"], f"{x['mode']}, {x['precision']}"][label].append(x)
    subjects, settings = (list(dict.fromkeys(key[i] for key in panels)) for i in (0, 1))
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    lengths = sorted({x["residues"] for x in results})

    figure = Figure(figsize=(1 + 3 * len(settings), 0.5 + 5 * len(subjects)), layout="constrained")
    grid, legend = figure.subplots(2 * len(subjects), len(settings), squeeze=False, sharey="row"), {}
    for (subject, setting), lines in panels.items():
        top = 2 * subjects.index(subject)
        for row, (key, unit, name) in enumerate(
            (("seconds", 1, "seconds"), ("peak_bytes", 1e9, "peak memory, GB")), top
        ):
            axes = grid[row, settings.index(setting)]
            for label, points in lines.items():
                points = sorted(points, key=lambda x: x["residues"])
                values = [x[key] / unit if x[key] and not x["failure"] else math.nan for x in points]
                style = {"color": f"C{labels.index(label) % 10}", "linewidth": 2.5 if points[0]["ours"] else 1}
                (legend[label],) = axes.plot([x["residues"] for x in points], values, marker=".", **style)
            axes.set(xscale="log", ylabel="" if settings.index(setting) else name)
            axes.set(title=f"{subject}, {setting}" if row == top else "", xlabel="" if row == top else "residues")
            axes.set_xticks(lengths, map(str, lengths))
            axes.set_xticks([], minor=True)
            axes.grid(alpha=0.3)
    for row_of_axes in grid:
        if any(y > 0 for axes in row_of_axes for line in axes.lines for y in line.get_ydata()):
            row_of_axes[0].set_yscale("log")
            row_of_axes[0].yaxis.set_major_formatter("{x:g}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=2 * len(settings), frameon=False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=90)
