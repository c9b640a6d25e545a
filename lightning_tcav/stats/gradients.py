"""Everything that is kept of one layer's gradients."""

import torch
from torch import Tensor

from lightning_tcav.stats import distribution
from lightning_tcav.stats.cavs import LayerCAVs
from lightning_tcav.stats.metric import TCAVScore


class GradientStats:
    """Per target: the sign counts, the summed gradient, and a histogram along each main CAV."""

    def __init__(self, cavs: LayerCAVs, targets: int) -> None:
        device = cavs.main.device
        # The evaluation merges ranks itself, since `tcav()` may be called on one rank alone.
        self.score = TCAVScore(targets, cavs.count, sync_on_compute=False).to(device)
        self.gradient = torch.zeros(targets, cavs.coordinate_count, dtype=torch.float64, device=device)
        self.histogram = torch.zeros(targets, len(cavs.starts), distribution.BINS, dtype=torch.int32, device=device)
        self._main = torch.tensor(cavs.starts, device=device)

    def add(self, sensitivities: Tensor, coordinates: Tensor, target: Tensor) -> None:
        """Count examples for their `target`, or not at all where that is -1."""
        self.score.update(sensitivities, target)
        counted, index = (target >= 0)[:, None], target.clamp(min=0)
        self.gradient.index_add_(0, index, coordinates.double().nan_to_num(0, 0, 0) * counted)
        bins = distribution.bin_of(sensitivities[:, self._main])
        rows = index[:, None] * len(self._main) + torch.arange(len(self._main), device=index.device)
        ones = counted.expand_as(bins).flatten().int()
        self.histogram.view(-1).index_add_(0, (rows * distribution.BINS + bins).flatten(), ones)

    def sums(self) -> list[Tensor]:
        return [*map(torch.as_tensor, self.score.metric_state.values()), self.gradient, self.histogram]
