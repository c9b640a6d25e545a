"""What a result keeps in order to find a concept in new inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]


class Detector(NamedTuple):
    """For one concept at one layer. See `stats.detection` for what the parts mean."""

    weights: Values
    offset: Values
    gap: Values
    direction: Values  # Empty if the layer has no positions.
    baseline: Values


def mappable(detectors: Mapping[tuple[str, str], Detector], concept: str) -> dict[str, Detector]:
    """A concept's detectors at the layers that have positions."""
    return {layer: found for (name, layer), found in detectors.items() if name == concept and found.direction.size}
