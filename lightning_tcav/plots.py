"""Matplotlib figures of a result or a history."""

from lightning_tcav.reporting.cards import plot_findings, plot_reliance, plot_trend
from lightning_tcav.reporting.figures import plot_cavs, plot_depth, plot_heatmap, plot_scores, plot_sensitivities
from lightning_tcav.reporting.gallery import plot_extremes

__all__ = [
    "plot_cavs",
    "plot_depth",
    "plot_extremes",
    "plot_findings",
    "plot_heatmap",
    "plot_reliance",
    "plot_scores",
    "plot_sensitivities",
    "plot_trend",
]
