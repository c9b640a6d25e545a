"""A picture of one CAV among the examples, with the model's decision boundary."""

from matplotlib.figure import Figure
from torch import nn
from typing_extensions import Unpack

from lightning_tcav.data.concept import Concepts
from lightning_tcav.engine.offline import prepare
from lightning_tcav.engine.options import OptionKeywords, Options
from lightning_tcav.engine.plane import measure_plane
from lightning_tcav.reporting.plane import draw_plane


def plot_plane(
    model: nn.Module, data: object, concepts: Concepts, *, concept: str, layer: str, **options: Unpack[OptionKeywords]
) -> Figure:
    """Draw the plane of a CAV and the direction of greatest variance orthogonal to it.

    The examples are projected onto the plane. The concept's boundary lies midway between the two sides'
    means. The shading is the model's margin for the first target, got by running the rest of the model from
    points of the plane, and the solid line is where its decision changes.

    Args:
        model: As for `tcav`.
        data: As for `tcav`.
        concepts: See `Options`.
        concept: The name of the concept to draw.
        layer: The layer to draw it at.
        options: See `Options`. With a single logit, the target is class 1 by default.
    """
    settings: OptionKeywords = {**options, "layers": [layer]}
    prepared = prepare(model, data, Options(concepts=concepts, **settings))
    return draw_plane(measure_plane(prepared, concept), concept)
