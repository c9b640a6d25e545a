"""The TCAV score as a streaming metric."""

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_tcav.errors import TCAVError


class TCAVScore(Metric):
    """For each class and CAV, the share of that class's examples whose sensitivity is positive.

    The state is counts, so it merges exactly over batches and ranks. A class with no examples,
    with only zero sensitivities or with a non-finite one scores NaN, never 0.

    ```python
    >>> metric = TCAVScore(num_classes=3, num_cavs=1)
    >>> metric.update(torch.tensor([[0.3], [-0.1], [2.0]]), torch.tensor([0, 0, 1]))
    >>> metric.compute().flatten().tolist()
    [0.5, 1.0, nan]

    ```

    Args:
        num_classes: How many classes there are. Examples with any other target are ignored.
        num_cavs: How many sensitivities each example has.
        kwargs: Passed on to `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False
    count: Tensor
    positive: Tensor
    zero: Tensor
    non_finite: Tensor

    def __init__(self, num_classes: int, num_cavs: int = 1, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.num_classes, self.num_cavs = num_classes, num_cavs
        for name in ("count", "zero", "non_finite"):
            self.add_state(name, torch.zeros(num_classes, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("positive", torch.zeros(num_classes, num_cavs, dtype=torch.int32), dist_reduce_fx="sum")

    def update(self, sensitivities: Tensor, target: Tensor) -> None:
        """Add `sensitivities`, of shape `(examples, num_cavs)`, with each example's class in `target`."""
        values = sensitivities.detach()
        values = values[:, None] if values.ndim == 1 else values
        if target.ndim != 1 or values.shape != (len(target), self.num_cavs):
            raise TCAVError(
                f"Expected sensitivities of shape (examples, {self.num_cavs}) and targets of shape (examples,), "
                f"not {tuple(sensitivities.shape)} and {tuple(target.shape)}."
            )
        if self.count.is_inference() and not torch.is_inference_mode_enabled():
            for name, state in self.metric_state.items():
                setattr(self, name, torch.as_tensor(state).clone())
        counted = (target >= 0) & (target < self.num_classes)
        index = target.long().clamp(0, self.num_classes - 1)
        peak = values.abs().amax(1)  # NaN if any is.
        usable = counted & peak.isfinite()
        self.count.index_add_(0, index, counted.long())
        self.zero.index_add_(0, index, (counted & (peak == 0)).long())
        self.non_finite.index_add_(0, index, (counted & ~usable).long())
        self.positive.index_add_(0, index, ((values > 0) & usable[:, None]).int())

    def compute(self) -> Tensor:
        """The scores, of shape `(num_classes, num_cavs)`."""
        return shares(self.positive, self.count, self.zero, self.non_finite)


def shares(positive: Tensor, count: Tensor, zero: Tensor, non_finite: Tensor) -> Tensor:
    measured = (zero < count) & (non_finite == 0)
    return (positive / count[:, None]).where(measured[:, None], torch.nan)
