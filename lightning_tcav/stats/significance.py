"""The effect of a concept on each target, and the permutation test of it."""

from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from lightning_tcav.devices import to_device, to_host
from lightning_tcav.stats.activations import ActivationMatrix, Erasure
from lightning_tcav.stats.resampling import Contrast, on_device

TIES = 1 - 1e-9  # Statistics this close count as equal.


class Pool(NamedTuple):
    size: int
    deviation: Tensor  # Per target, of `g . a`.


class Effect(NamedTuple):
    """Per target."""

    size: Tensor
    margin: Tensor  # Half the width of its 95% interval.
    statistics: Tensor  # (targets, relabellings), standardised and absolute. The truth is first.


def measure_effect(
    values: Tensor, contrast: Contrast, pool: Pool, matrix: ActivationMatrix, erasure: Erasure | None
) -> Effect:
    """Test `g . (mean concept activation - mean negative activation)`, given `values = g . a` per target.

    The effect is that difference in standard deviations of the pool's values.
    """
    extra = torch.zeros_like(pool.deviation)
    if erasure:
        values = to_device(values, erasure.products.device)
        extra = _erasure_variance(values, on_device(contrast, values.device), matrix, erasure)
        extra, values = to_host({0: extra, 1: erasure.on_values(values)}).values()
    units = contrast.unit_means(values[:, contrast.fits.rows])
    units = units - units.mean(1, keepdim=True)
    spread = torch.linalg.vector_norm(units, dim=1) / (units.shape[1] - 1) ** 0.5
    scale = pool.deviation.where(pool.deviation > 1e-6 * spread, spread)  # A layer may be silent on the whole pool.
    differences = contrast.differences(units)
    size = differences[:, 0] / scale
    variance = (contrast.variance(units) + extra) / scale.square() + size.square() / (2 * pool.size)

    statistics = differences.sub_(differences.mean(1, keepdim=True)).abs_()
    null_variance = torch.linalg.vector_norm(statistics, dim=1).square() / statistics.shape[1]
    statistics /= null_variance.sqrt()[:, None]
    statistics[:, 0] /= (1 + extra / null_variance).sqrt()
    return Effect(
        size, float(special.stdtrit(contrast.freedom, 0.975)) * variance.sqrt(), statistics.nan_to_num_(0, 0, 0)
    )


def p_value(observed: Tensor, relabelled: Tensor) -> Tensor:
    """The share of relabellings, the true one included, whose statistic is at least the observed one."""
    return (1 + (relabelled >= observed[:, None] * TIES).sum(-1, dtype=torch.float64)) / (1 + relabelled.shape[-1])


def _erasure_variance(values: Tensor, contrast: Contrast, matrix: ActivationMatrix, erasure: Erasure) -> Tensor:
    """What the luck of the nuisance's examples adds, by the delta method. Permutations do not see it."""
    fits = contrast.fits
    difference = matrix.combine(fits.sets, 2 * fits.weights[0]).double()
    share = difference @ erasure.direction / erasure.square
    rest = matrix.along(difference - share * erasure.direction).double()
    influence = share * erasure.on_values(values) + erasure.slope(values).outer(rest)
    nuisance = erasure.contrast
    return nuisance.variance(nuisance.unit_means(influence[:, nuisance.fits.rows]))
