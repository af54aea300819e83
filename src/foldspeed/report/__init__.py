"""Pictures of results. All but the page need the extra `plot`."""

from foldspeed.report.confidence import Shown, can_plot, plot_coverage, plot_pae, plot_plddt
from foldspeed.report.curves import plot_curves
from foldspeed.report.page import write_page
from foldspeed.report.scaling import check_picture, plot_scaling

__all__ = [
    "Shown",
    "can_plot",
    "check_picture",
    "plot_coverage",
    "plot_curves",
    "plot_pae",
    "plot_plddt",
    "plot_scaling",
    "write_page",
]
