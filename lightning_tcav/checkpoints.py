"""Scoring a series of checkpoints."""

from collections.abc import Iterable

from torch import nn
from typing_extensions import Unpack

from lightning_tcav.data.concept import Concepts
from lightning_tcav.engine.options import OptionKeywords, Options
from lightning_tcav.engine.sweep import score_checkpoints
from lightning_tcav.results.result import TCAVResult
from lightning_tcav.results.storage import FilePath


def tcav_checkpoints(
    model: nn.Module,
    checkpoints: FilePath | Iterable[FilePath],
    data: object,
    concepts: Concepts,
    *,
    weights: str | None = None,
    trust: bool = False,
    progress: bool = True,
    **options: Unpack[OptionKeywords],
) -> list[TCAVResult]:
    """Score each checkpoint in step order, reading the data once. `model` gets its own weights back.

    Args:
        model: The architecture, on the device to compute on.
        checkpoints: Lightning checkpoints or plain state dicts: a file, a folder, or a list of either. If any
            stores no step, the order is that of the numbers in the file names.
        data: As for `tcav`.
        concepts: See `Options`.
        weights: Which weights to score in files that hold several sets, such as `"state_dict_ema"` beside
            `"state_dict"`. Without it such a file is refused, with a list of the choices.
        trust: Allow files that hold arbitrary Python objects. Loading those can run any code.
        progress: Show progress bars.
        options: See `Options`.

    Returns:
        A history like the callback's. Each result's `provenance["checkpoint"]` is its file's name.
    """
    return score_checkpoints(model, checkpoints, data, Options(concepts=concepts, **options), trust, progress, weights)
