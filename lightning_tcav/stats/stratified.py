"""Contrasts inside classes or pairs, which are free of whatever the classes or the pairs differ in."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.stats.resampling import (
    BOOTSTRAPS,
    FOLDS,
    MIN_EXAMPLES,
    MIN_GROUPS,
    PERMUTATIONS,
    Array,
    Contrast,
    make_fits,
)


@dataclass(frozen=True, eq=False)
class StratifiedContrast(Contrast):
    """The slope of the activations on the amount of a concept, pooled over strata.

    For a concept that is present or absent, that is the difference between the two within each stratum. Its
    `relabellings` hold each unit's amount less its stratum's mean, shuffled within strata.
    """

    unit_strata: Tensor

    def differences(self, units: Tensor) -> Tensor:
        amounts = self.relabellings.to(units.dtype)
        return units @ amounts.T / amounts[0].square().sum()

    def variance(self, units: Tensor) -> Tensor:
        """The sandwich estimate. For pairs it is that of the paired t-test."""
        amounts, sizes = self.relabellings[0].to(units.dtype), torch.bincount(self.unit_strata)
        means = units.new_zeros(len(units), len(sizes)).index_add_(1, self.unit_strata, units) / sizes
        weight = amounts.square().sum()
        residuals = units - means[:, self.unit_strata] - (units @ amounts / weight).outer(amounts)
        count = self.concept_units + self.negative_units
        strata = torch.bincount(self.unit_strata, amounts.abs()).count_nonzero()
        return (residuals * amounts).square().sum(1) / weight**2 * count / (count - strata - 1).clamp(min=1)


def plan_stratified(
    name: str,
    sets: Sequence[range],
    amounts: Array,
    strata: Array,
    groups: Array,
    draws: int,
    seed: int,
) -> StratifiedContrast:
    """Each array has a value for each example of `sets`. An amount of NaN leaves the example out."""
    known = np.isfinite(amounts)
    amounts = np.where(known, amounts, 0)
    strata, groups = _numbered(np.where(known, strata, -1)), _numbered(groups)
    is_presence = bool(np.isin(amounts, (0, 1)).all())
    # A group counts once in each stratum, or once on each side if it has examples on both.
    unit_of = _numbered(groups, strata, amounts if is_presence else strata)
    unit_sizes = np.bincount(unit_of)
    unit_strata = strata[np.unique(unit_of, return_index=True)[1]]
    unit_amounts = _centred(np.ones((1, len(unit_sizes))), np.bincount(unit_of, amounts) / unit_sizes, unit_strata)[0]

    rng = np.random.default_rng([seed, 8, zlib.crc32(name.encode())])
    everyone = _centred(np.ones((1, len(amounts))), amounts, strata)
    above, below = everyone[0] > 0, everyone[0] < 0
    luck = np.where(below, rng.random((draws, len(amounts))), np.inf)
    drawn = ~below | (luck.argsort(1).argsort(1) < above.sum())  # As many of the negatives as there are positives.
    group_count = groups.max() + 1
    redrawn = rng.multinomial(group_count, np.full(group_count, 1 / group_count), BOOTSTRAPS)[:, groups]
    # Dealing out first the groups that have the concept gives each fold its share of them.
    turns = np.lexsort((rng.random(group_count), np.bincount(groups, above) == 0)).argsort()
    out = (turns % FOLDS)[groups] == np.arange(FOLDS)[:, None]
    counts = np.concatenate([np.ones_like(everyone), drawn, redrawn, ~out])
    weights = _centred(counts, amounts, strata)
    weights /= np.abs(weights).sum(1, keepdims=True).clip(min=1e-300)

    in_place = np.argsort(unit_strata, kind="stable")
    shuffles = np.argsort(unit_strata + rng.random((PERMUTATIONS, len(unit_strata))), axis=1)
    relabellings = np.tile(unit_amounts, (1 + PERMUTATIONS, 1))
    relabellings[1:, in_place] = unit_amounts[shuffles]
    concept_units, negative_units = int((unit_amounts > 0).sum()), int((unit_amounts < 0).sum())
    return StratifiedContrast(
        make_fits(sets, weights, out * weights[0], strata),
        size=int(above.sum()),
        testable=min(above.sum(), below.sum()) >= MIN_EXAMPLES and min(concept_units, negative_units) >= MIN_GROUPS,
        unit_of=torch.tensor(unit_of),
        unit_sizes=torch.tensor(unit_sizes),
        unit_groups=torch.tensor(groups[np.unique(unit_of, return_index=True)[1]]),
        concept_units=concept_units,
        negative_units=negative_units,
        relabellings=torch.tensor(relabellings),
        unit_strata=torch.tensor(unit_strata),
    )


def _centred(counts: Array, amounts: Array, strata: Array) -> Array:
    """For each row of `counts`: each amount less its stratum's mean, times the example's count."""
    order = np.argsort(strata, kind="stable")
    starts = np.searchsorted(strata[order], np.arange(strata.max() + 1))
    sums, sizes = (np.add.reduceat(values[:, order], starts, axis=1) for values in (counts * amounts, counts))
    deviations = amounts - (sums / sizes.clip(min=1e-300))[:, strata]
    return counts * np.where(np.abs(deviations) > 1e-9, deviations, 0)


def _numbered(*keys: Array) -> Array:
    """A number for each distinct combination of `keys`, in the order that they first appear."""
    codes = np.stack([np.unique(key, return_inverse=True)[1] for key in keys], axis=1)
    _, first, inverse = np.unique(codes, axis=0, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse.ravel()]
