"""A histogram of sensitivities that has a fixed size, merges by addition and needs no range in advance."""

import torch
from torch import Tensor

_PER_DECADE, _SMALLEST, _LARGEST = 10, -12, 6
_SIDE = _PER_DECADE * (_LARGEST - _SMALLEST)
BINS = 2 * _SIDE + 1  # Logarithmic on both sides of a bin for zero.
QUANTILES = (5, 25, 50, 75, 95)


def bin_of(values: Tensor) -> Tensor:
    values = values.nan_to_num(0, 0, 0)
    level = ((values.abs().log10() - _SMALLEST) * _PER_DECADE).ceil().clamp(1, _SIDE)
    return (_SIDE + values.sign() * level).long()


def centres(device: torch.device | None = None) -> Tensor:
    """The value that stands for each bin, within 12% of any that fall in it."""
    levels = torch.arange(-_SIDE, _SIDE + 1, dtype=torch.float64, device=device)
    return levels.sign() * 10 ** (_SMALLEST + (levels.abs() - 0.5) / _PER_DECADE)


def quantiles(counts: Tensor) -> Tensor:
    """The `QUANTILES` of histograms along the last axis."""
    below = counts.cumsum(-1, dtype=torch.int32)
    wanted = (below[..., -1:].double() * below.new_tensor(QUANTILES) / 100).ceil().int()
    return centres(counts.device)[torch.searchsorted(below, wanted).clamp(max=BINS - 1)]
