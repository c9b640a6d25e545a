"""Everything that is kept of one layer's gradients."""

import torch
from torch import Tensor

from lightning_tcav.stats import distribution
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.metric import TCAVScore

_CACHED_VALUES = 2**19


class GradientStats(TCAVScore):
    """Per target: the sign counts of `TCAVScore`, the summed gradient, and a histogram along each main CAV."""

    gradient: Tensor
    histogram: Tensor

    def __init__(self, cavs: LayerCAVs, targets: int) -> None:
        super().__init__(targets, cavs.count)
        self.add_state("gradient", torch.zeros(targets, cavs.coordinate_count, dtype=torch.float64), "sum")
        self.add_state("histogram", torch.zeros(targets, len(cavs.starts), distribution.BINS, dtype=torch.int32), "sum")
        self.to(cavs.main.device)

    def add_gradients(self, cavs: LayerCAVs, gradients: Tensor, target: Tensor) -> None:
        """Count examples for their `target`, or not at all where that is -1."""
        gradients, target = gradients.to(self.device), target.to(self.device)
        main = torch.tensor(cavs.starts, device=self.device)
        # A CPU is several times faster if the sensitivities stay in its cache.
        step = max(_CACHED_VALUES // cavs.count, 64) if self.device.type == "cpu" else len(target)
        for part, targets in zip(gradients.split(step), target.split(step), strict=True):
            sensitivities, coordinates = cavs.project(part)
            self.update(sensitivities, targets)
            counted, index = (targets >= 0)[:, None], targets.clamp(min=0)
            self.gradient.index_add_(0, index, coordinates.double().nan_to_num(0, 0, 0) * counted)
            bins = distribution.bin_of(sensitivities[:, main])
            rows = index[:, None] * len(main) + torch.arange(len(main), device=index.device)
            ones = counted.expand_as(bins).flatten().int()
            self.histogram.view(-1).index_add_(0, (rows * distribution.BINS + bins).flatten(), ones)
