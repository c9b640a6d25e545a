"""One concept's reliance, before it has a verdict."""

from dataclasses import dataclass

import numpy as np

from lightning_tcav.stats.reliance import Estimate


@dataclass(frozen=True)
class Measurement:
    """The arrays have a value for each target."""

    estimate: Estimate
    n: int
    flips: np.ndarray | float = np.nan
    across_labels: Estimate | None = None  # For a regression: the same comparison, without holding the label fixed.
