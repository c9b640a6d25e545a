"""Finding a measured concept in new inputs."""

import pandas as pd
from torch import Tensor, nn

from lightning_tcav.engine import searching
from lightning_tcav.engine.scanning import scanning
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.readers import Adapter
from lightning_tcav.results.detectors import mappable
from lightning_tcav.results.result import TCAVResult


def locate(
    model: nn.Module,
    inputs: object,
    result: TCAVResult,
    concept: str,
    *,
    layer: str | None = None,
    forward: Adapter | None = None,
) -> Tensor:
    """Where in each input the model sees a concept.

    Args:
        model: The model that `result` measured, with the same weights.
        inputs: A batch of inputs, or data in any form that `tcav` takes. Labels are not needed.
        result: A fresh result, or one loaded with its CAVs.
        concept: The concept's name.
        layer: One of the result's layers. By default, a mean over them, weighted by how well each tells the concept.
        forward: The `forward=` that the result was measured with, if any.

    Returns:
        `(inputs, height, width)` or `(inputs, tokens)`, on the CPU. A value says how many standard deviations that
        place is more like the concept than usual, and is 0 where it is not, and on padding.
    """
    detectors = searching.detectors_of(result, concept)
    usable = mappable(result.detectors, concept)
    if not usable:
        raise TCAVError(
            f"None of the layers {list(detectors)} has positions, so there is no map to draw. "
            "For images or sequences, measure with `layers=` set to blocks before the pooling."
        )
    if layer is not None and layer not in usable:
        raise TCAVError(f"There is no map of {concept!r} at {layer!r}. {suggest(layer, usable)}")
    used = usable if layer is None else {layer: usable[layer]}
    options = searching.options_like(result, list(used), forward)
    with scanning(model, inputs, options, result.provenance["call"]["batch"]) as scan:
        return searching.find_maps(scan, used)


def carriers(
    model: nn.Module,
    data: object,
    result: TCAVResult,
    concept: str,
    *,
    forward: Adapter | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Rank the examples of any dataset by how much of a concept the model sees in them. It keeps no batch.

    Args:
        model: The model that `result` measured, with the same weights.
        data: In any form that `tcav` takes, or a stream. Labels are not needed, and a loader may shuffle.
        result: A fresh result, or one loaded with its CAVs.
        concept: The concept's name.
        forward: The `forward=` that the result was measured with, if any.
        progress: Show a progress bar once the work has taken two seconds.

    Returns:
        A row per example, strongest first: its `index` in the dataset or stream; its `strength`, on a scale
        from 0 for what the concept was compared with to 1 for the concept's own examples; its `label`; and its
        `path`, if the dataset or the batch has one.
    """
    detectors = searching.detectors_of(result, concept)
    options = searching.options_like(result, list(detectors), forward)
    with scanning(model, data, options, result.provenance["call"]["batch"], progress) as scan:
        return searching.find_carriers(scan, detectors)
