"""Matplotlib figures of a result or a history."""

from lightning_tcav.reporting.figures import (
    plot_cavs,
    plot_depth,
    plot_extremes,
    plot_heatmap,
    plot_scores,
    plot_sensitivities,
    plot_trend,
)

__all__ = [
    "plot_cavs",
    "plot_depth",
    "plot_extremes",
    "plot_heatmap",
    "plot_scores",
    "plot_sensitivities",
    "plot_trend",
]
