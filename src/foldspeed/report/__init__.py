"""Pictures of results. They need the extra `plot`."""

from foldspeed.report.scaling import check_picture, plot_scaling

__all__ = ["check_picture", "plot_scaling"]
