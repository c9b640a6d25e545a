"""Everything that is kept of one layer's gradients."""

import torch
from torch import Tensor

from lightning_tcav.stats import distribution
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.metric import TCAVScore

# Gradients wait until they amount to this many values or examples, since each projection reads all the activations.
PENDING_VALUES, MAX_PENDING = 2**22, 1024
PROJECTED_VALUES = (
    2**19
)  # Sensitivities at once. That bounds memory, and a CPU is fastest while they stay in its cache.


class GradientStats(TCAVScore):
    """Per target: `TCAVScore`'s sign counts, sums of sensitivities and gradients, and each main CAV's histogram."""

    total: Tensor
    squares: Tensor
    gradient: Tensor
    histogram: Tensor

    def __init__(self, cavs: LayerCAVs, targets: int) -> None:
        super().__init__(targets, cavs.count)
        self.add_state("total", torch.zeros(targets, cavs.count, dtype=torch.float64), "sum")
        self.add_state("squares", torch.zeros(targets, dtype=torch.float64), "sum")
        self.add_state("gradient", torch.zeros(targets, cavs.coordinate_count, dtype=torch.float64), "sum")
        self.add_state("histogram", torch.zeros(targets, len(cavs.starts), distribution.BINS, dtype=torch.int32), "sum")
        self.to(cavs.main.device, non_blocking=True)

    def add_gradients(self, cavs: LayerCAVs, gradients: Tensor, target: Tensor) -> None:
        """Count examples for their `target`, or not at all where that is -1."""
        gradients, target = gradients.to(self.device), target.to(self.device)
        main = cavs.main_columns
        step = max(PROJECTED_VALUES // cavs.count, 64)
        for part, targets in zip(gradients.split(step), target.split(step), strict=True):
            sensitivities, coordinates = cavs.project(part)
            self.update(sensitivities, targets)
            counted, index = (targets >= 0)[:, None], targets.clamp(min=0)
            values = sensitivities.nan_to_num(0, 0, 0).double().mul_(counted)
            self.total.index_add_(0, index, values)
            self.squares.index_add_(0, index, torch.linalg.vector_norm(values, dim=1).square())
            self.gradient.index_add_(0, index, coordinates.double().nan_to_num(0, 0, 0) * counted)
            bins = distribution.bin_of(sensitivities[:, main])
            rows = index[:, None] * len(main) + torch.arange(len(main), device=index.device)
            ones = counted.expand_as(bins).flatten().int()
            self.histogram.view(-1).index_add_(0, (rows * distribution.BINS + bins).flatten(), ones)
