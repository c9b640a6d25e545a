"""TCAV for any `nn.Module`, without a Trainer."""

from torch import nn
from typing_extensions import Unpack

from lightning_tcav.data.concept import Concepts
from lightning_tcav.engine.offline import prepare
from lightning_tcav.engine.options import OptionKeywords, Options
from lightning_tcav.results.result import TCAVResult


def tcav(
    model: nn.Module, data: object, concepts: Concepts, *, progress: bool = True, **options: Unpack[OptionKeywords]
) -> TCAVResult:
    """Measure how `model` relies on `concepts`, on the device that it is on. The model is left as it was.

    Args:
        model: Any module. Of a LightningModule, what its `validation_step` computes is scored.
        data: The labelled examples to score: a DataLoader, a Dataset, a LightningDataModule that is set up,
            a list of batches, or whole tensors as `(inputs, labels)` or in a dict.
        concepts: See `Options`.
        progress: Show a progress bar once the work has taken two seconds.
        options: See `Options`.
    """
    return prepare(model, data, Options(concepts=concepts, **options), progress).score(progress)
