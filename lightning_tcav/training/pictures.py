"""Which figures a dashboard gets."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from lightning_tcav.reporting import canvas, cards, figures, gallery
from lightning_tcav.results.result import TCAVResult, history_frame
from lightning_tcav.training import tags

RELIANCE_CARDS = 5


def pictures_of(history: list[TCAVResult], kinds: Collection[str]) -> dict[str, NDArray[np.uint8]]:
    """Reliance cards are named by rank and not by concept, so that the strongest is never the one left out."""
    result, frame = history[-1], history_frame(history, "reliance")
    drawn = {"findings": cards.plot_findings(history)}
    for rank, finding in enumerate(result.findings[:RELIANCE_CARDS], 1):
        drawn[f"reliance {rank}"] = cards.reliance_card(frame, finding.concept, result.provenance)
        if overlays := gallery.overlay_card(result, finding.concept):
            drawn[f"where {rank}"] = overlays
    for layer in result.provenance["layers"]:
        if "heat_maps" in kinds:
            drawn[f"heat map/{tags.escape(layer)}"] = figures.heat_card(result, layer)
        for concept in result.provenance["concepts"] if "trends" in kinds else ():
            drawn[f"trends/{tags.path(concept, layer)}"] = cards.plot_trend(history, concept, layer)
    return {name: canvas.pixels(figure) for name, figure in drawn.items()}
