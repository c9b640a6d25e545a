"""Reliance: the change in a target's predicted probability when a concept is present.

It is averaged half over the examples of the target's class and half over the others, or over whichever of the two
can be measured. Examples of one *group* count as one in every variance.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from lightning_tcav.stats.resampling import Array

_TARGETS_AT_ONCE = 64
_FEWEST_BESIDE_MORE = 5


class Estimate(NamedTuple):
    """A value for each target. It is NaN where neither half can be measured."""

    value: Array
    variance: Array
    freedom: Array

    @property
    def margin(self) -> Array:
        """Half the width of the 95% interval."""
        return special.stdtrit(self.freedom, 0.975) * np.sqrt(self.variance)

    @property
    def p_value(self) -> Array:
        """Two-sided, from the same t distribution as the interval, so that the two always agree."""
        with np.errstate(all="ignore"):
            t = np.where(self.value == 0, 0, np.abs(self.value) / np.sqrt(self.variance))
        return 2 * special.stdtr(self.freedom, -t)

    def scaled(self, factor: Array | float) -> "Estimate":
        return Estimate(self.value * factor, self.variance * factor**2, self.freedom)


def from_changes(change: Tensor, halves: Tensor, group_of: Tensor) -> Estimate:
    """The reliance that examples' own changes in probability show.

    Args:
        change: `(examples, targets)`.
        halves: `(examples, 2, targets)`: the weight of each example in each half.
        group_of: Numbered from 0.
    """
    weights, changes = _sums(halves, group_of), _sums(halves * change[:, None], group_of)
    groups, totals = (weights > 0).sum(0), weights.sum(0)
    # The interval of a handful is so wide that it would drown what the other half shows.
    is_measured = groups >= groups.amax(0).clamp(2, _FEWEST_BESIDE_MORE)
    share = is_measured / is_measured.sum(0)
    means = (changes.sum(0) / totals).where(is_measured, 0)
    influence = ((changes - means * weights) / totals * (groups / (groups - 1)).sqrt()).where(is_measured, 0) * share
    by_half = influence.square().sum(0)
    freedom = by_half.sum(0).square() / (by_half.square() / (groups - 1).clamp(min=1)).sum(0)
    value, variance = (share * means).sum(0), influence.sum(1).square().sum(0)
    return Estimate(value.numpy(), variance.numpy(), freedom.nan_to_num(1).clamp(min=1).numpy())


def within_strata(amounts: Tensor, outputs: Tensor, strata: Tensor, own: Tensor, groups: Tensor) -> Estimate:
    """The reliance that a comparison of examples shows: the slope of `outputs` on `amounts` inside each stratum.

    Args:
        amounts: How much of the concept each example has.
        outputs: `(examples, targets)`.
        strata, groups: Numbered from 0.
        own: For each target, the stratum that is its own half, or -1.
    """
    parts = [
        _within_strata(amounts.double(), columns.double(), strata, targets, groups)
        for columns, targets in zip(outputs.split(_TARGETS_AT_ONCE, 1), own.split(_TARGETS_AT_ONCE), strict=True)
    ]
    return concatenated(parts)


def concatenated(estimates: list[Estimate]) -> Estimate:
    return Estimate(*map(np.concatenate, zip(*estimates, strict=True)))


def holm(p_values: Array) -> Array:
    """Holm's adjustment, over the values that are not NaN."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted


def _sums(values: Tensor, by: Tensor) -> Tensor:
    return values.new_zeros(int(by.max()) + 1 if len(by) else 0, *values.shape[1:]).index_add_(0, by, values)


def _within_strata(amounts: Tensor, outputs: Tensor, strata: Tensor, own: Tensor, groups: Tensor) -> Estimate:
    sizes = torch.bincount(strata).double()
    centred = amounts - (_sums(amounts, strata) / sizes)[strata]
    deviations = outputs - (_sums(outputs, strata) / sizes[:, None])[strata]
    squares = _sums(centred.square(), strata)
    varies = squares > 1e-9
    pulls = (centred / squares[strata]).where(varies[strata], 0)  # Of each example on its stratum's slope.
    slopes = _sums(pulls[:, None] * deviations, strata).nan_to_num(0)

    is_own = torch.arange(len(sizes))[:, None] == own
    halves = torch.stack([is_own, ~is_own]) * (sizes * varies)[:, None]
    totals = halves.sum(1, keepdim=True)
    shares = (halves / totals).where(totals > 0, 0).sum(0) / (totals > 0).sum(0)  # (strata, targets)

    # Residuals understate the noise of a small cell, and show none for a cell of one. The share that they miss is
    # the leverage, so that share of each group's variance is taken from its whole stratum.
    weights = pulls[:, None] * shares[strata]
    residuals = deviations - centred[:, None] * slopes[strata]
    spread = (_sums(deviations.square(), strata) / (sizes[:, None] - 1).clamp(min=1)).sqrt()
    expected = _sums(weights * spread[strata], groups).square()
    leverage = _sums(pulls * centred + 1 / sizes[strata], groups).clamp(max=1)
    variance = (_sums(weights * residuals, groups).square() + leverage[:, None] * expected).sum(0)
    freedom = (expected.sum(0).square() / expected.square().sum(0) - 1).nan_to_num(1).clamp(min=1)
    value = (shares * slopes).sum(0).where(variance.isfinite(), torch.nan)
    return Estimate(value.numpy(), variance.numpy(), freedom.numpy())
