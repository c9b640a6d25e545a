"""Directions that tell whether an example, or a position in it, has a concept."""

from typing import NamedTuple

import torch
from torch import Tensor

# How much of each feature's variance is added to the covariance. Positions are noisier, and need more.
_EXAMPLE_SHRINKAGE, _POSITION_SHRINKAGE = 0.3, 1.0
_MAX_ROWS = 2048


class Discriminants(NamedTuple):
    """A row for each concept. `summaries @ weights - offsets` is 0 without it and `gaps` with it, on average."""

    weights: Tensor
    offsets: Tensor
    gaps: Tensor


class Locators(NamedTuple):
    """A row for each concept. `channels @ directions - baselines` is in standard deviations of a usual position."""

    directions: Tensor
    baselines: Tensor  # On the grid that the layer is pooled to.


def fit_discriminants(summaries: Tensor, pool: range, contrasts: Tensor) -> Discriminants:
    """Fisher's discriminant, with each concept's own difference and the pool's covariance.

    Args:
        summaries: `(examples, features)`.
        contrasts: `(concepts, examples)`: weights that sum to 1 over those with the concept, and to -1 over the rest.
    """
    summaries = summaries.nan_to_num(0, 0, 0)
    differences, without = contrasts @ summaries, -contrasts.clamp(max=0) @ summaries
    weights = _whitened(differences, summaries[pool.start : pool.stop], _EXAMPLE_SHRINKAGE)
    return Discriminants(weights, (weights * without).sum(1), (weights * differences).sum(1))


def fit_locators(maps: Tensor, differences: Tensor) -> Locators:
    """`maps` are `(examples, channels, *cells)` of usual examples; `differences`, each concept's mean by channel."""
    mean, cells = maps.mean(0), maps[0, 0].numel()
    positions = (maps[: max(_MAX_ROWS // cells, 8)] - mean).movedim(1, -1).flatten(0, -2)
    directions = _whitened(differences, positions, _POSITION_SHRINKAGE)
    spread = (positions @ directions.T).square().mean(0).sqrt()
    directions = directions / spread.where(spread > 0, 1)[:, None]
    return Locators(directions, torch.tensordot(directions, mean, 1))


def standardised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Centred rows over each feature's scale, and that scale. Its floor keeps a nearly dead channel from ruling."""
    centred = rows - rows.mean(0)
    spread = centred.square().mean(0).sqrt()
    scale = spread + 0.05 * spread.mean()
    scale = scale.where(scale > 0, 1)
    return centred / scale, scale


def _whitened(differences: Tensor, rows: Tensor, shrinkage: float) -> Tensor:
    """`differences` times the inverse of the shrunk covariance of `rows`, solved on whichever side is smaller."""
    unit, scale = standardised(rows[:: -(-len(rows) // _MAX_ROWS)])
    unit, wanted = unit / len(unit) ** 0.5, (differences / scale).T
    is_wide = unit.shape[1] > len(unit)
    square = unit @ unit.T if is_wide else unit.T @ unit
    square.diagonal().add_(shrinkage)
    solved = torch.linalg.solve_ex(square, unit @ wanted if is_wide else wanted).result
    return ((wanted - unit.T @ solved) / shrinkage if is_wide else solved).T / scale
