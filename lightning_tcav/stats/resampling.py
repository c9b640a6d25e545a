"""Which examples each draw, bootstrap, fold and permutation uses. Fixed by the seed, and kept on the host."""

import math
import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.devices import to_device

BOOTSTRAPS = 100
FOLDS = 5
PERMUTATIONS = 999
MIN_EXAMPLES = 5
MIN_GROUPS = 3
_MIN_RELABELLINGS = 40  # With fewer, no two-sided test can reach 0.05.

Array = np.ndarray


@dataclass(frozen=True, eq=False)
class Fits:
    """Fits over some of the reference examples, as signed weights (see `estimators`)."""

    sets: tuple[range, ...]  # Rows of the activation matrix, in the order of the weights' columns.
    rows: Tensor
    weights: Tensor
    held_out: Tensor  # The last fits are for cross-validation. These weights score them.
    strata: Tensor | None = None  # If examples are only ever compared with others of their stratum.

    @property
    def cav_count(self) -> int:
        return len(self.weights) - len(self.held_out)


@dataclass(frozen=True, eq=False)
class Contrast:
    """A concept against its negatives.

    Its fits are: all examples, each draw, each bootstrap, each fold. A *unit* is one group's examples on
    one side, and counts once in the test.
    """

    fits: Fits
    size: int
    testable: bool
    unit_of: Tensor
    unit_sizes: Tensor
    unit_groups: Tensor
    concept_units: int  # These come first.
    negative_units: int
    relabellings: Tensor  # (1 + PERMUTATIONS, units): which units count as the concept. The truth is first.

    @property
    def freedom(self) -> int:
        return max(min(self.concept_units, self.negative_units) - 1, 1)

    def differences(self, units: Tensor) -> Tensor:
        """The concept's mean less the negatives', under each relabelling. `units` are centred, a row per target."""
        return (units @ self.relabellings.to(units.dtype).T) * (1 / self.concept_units + 1 / self.negative_units)

    def variance(self, units: Tensor) -> Tensor:
        """Of the true difference. A group on both sides is a pair, whose common part cancels."""
        concept, negatives = (
            (side - side.mean(1, keepdim=True)) / math.sqrt(max(side.shape[1] * (side.shape[1] - 1), 1))
            for side in units.split([self.concept_units, self.negative_units], dim=1)
        )
        influence = torch.zeros_like(units).index_add_(1, self.unit_groups, torch.cat([concept, -negatives], dim=1))
        return influence.square().sum(1)

    def unit_means(self, values: Tensor) -> Tensor:
        """From a column per example to a column per unit."""
        if len(self.unit_sizes) == len(self.unit_of):
            return values
        sums = values.new_zeros(len(values), len(self.unit_sizes)).index_add_(1, self.unit_of, values)
        return sums / self.unit_sizes


Plan = TypeVar("Plan", Fits, Contrast)


def plan_contrast(name: str, sets: Sequence[range], groups: Sequence[Hashable], draws: int, seed: int) -> Contrast:
    """Plan the comparison of `sets[0]` with the other sets. `groups` covers them all, in order."""
    size, total = len(sets[0]), len(groups)
    is_concept = np.arange(total) < size
    group_of = _number(groups)
    unit_of = _number(list(zip(is_concept.tolist(), group_of.tolist(), strict=True)))
    unit_group = group_of[np.unique(unit_of, return_index=True)[1]]
    concept_units, units = int(unit_of[size - 1 :: -1].max()) + 1, len(unit_group)
    paired = np.bincount(unit_group)[unit_group] > 1
    pairs = int(paired.sum()) // 2
    testable = (
        min(size, total - size) >= MIN_EXAMPLES
        and min(concept_units, units - concept_units) >= MIN_GROUPS
        and math.comb(units - 2 * pairs, min(concept_units - pairs, units - concept_units - pairs, 8)) << pairs
        >= _MIN_RELABELLINGS
    )

    def side_by_side(counts: Array, stream: int) -> Array:
        """`counts` of the concept's examples against equally many of those of the negatives."""
        wanted = counts[:, :size].sum(1).clip(max=size)
        return _signed(counts[:, :size], _thin(counts[:, size:], wanted, np.random.default_rng([seed, stream])))

    everyone = np.ones((draws, total), dtype=np.int64)
    rng = np.random.default_rng([seed, 0])
    # A group on both sides is redrawn as a whole, so the three kinds of group are resampled apart.
    kind = np.zeros(unit_group.max() + 1, dtype=np.int64)
    np.add.at(kind, unit_group, np.where(np.arange(units) < concept_units, 1, 2))
    redrawn = np.zeros((BOOTSTRAPS, len(kind)), dtype=np.int64)
    for members in (np.flatnonzero(kind == which) for which in np.unique(kind)):
        redrawn[:, members] = rng.multinomial(len(members), np.full(len(members), 1 / len(members)), BOOTSTRAPS)
    fold_of = _folds(kind, seed)[group_of]
    out = fold_of == np.arange(min(FOLDS, concept_units, units - concept_units))[:, None]
    weights = np.concatenate(
        [
            _signed(everyone[:1, :size], everyone[:1, size:]),
            side_by_side(everyone, 1),
            side_by_side(redrawn[:, group_of], 2),
            side_by_side((~out).astype(np.int64), 3),
        ]
    )
    held_out = out * weights[0]

    # Concepts share the pool, so shared permutations would tie their null statistics together.
    rng = np.random.default_rng([seed, 4, zlib.crc32(name.encode())])
    truth = np.arange(units) < concept_units
    relabellings = np.tile(truth, (1 + PERMUTATIONS, 1))
    free, wanted = np.flatnonzero(~paired), concept_units - pairs
    if 0 < wanted < len(free):
        relabellings[1:, free[:wanted]] = False
        picks = rng.random((PERMUTATIONS, len(free))).argpartition(wanted)[:, :wanted]
        np.put_along_axis(relabellings[1:], free[picks], True, axis=1)
    if pairs:  # A group on both sides may only swap its own two halves.
        relabellings[1:, paired] ^= rng.integers(2, size=(PERMUTATIONS, len(kind)), dtype=bool)[:, unit_group[paired]]
    return Contrast(
        make_fits(sets, weights, held_out),
        size,
        testable,
        torch.tensor(unit_of),
        torch.tensor(np.bincount(unit_of)),
        torch.tensor(unit_group),
        concept_units,
        units - concept_units,
        torch.tensor(relabellings),
    )


def plan_random_concepts(pool: range, size: int, draws: int, seed: int) -> Fits:
    """Random concepts of `size` examples, each against as many others from the pool."""
    size = min(size, len(pool) // 2)
    rank = np.random.default_rng([seed, 5]).permuted(np.tile(np.arange(len(pool)), (draws, 1)), axis=1)
    weights = ((rank < size).astype(float) - ((rank >= size) & (rank < 2 * size))) / max(2 * size, 1)
    return make_fits([pool], weights, weights[:0])


def make_fits(sets: Sequence[range], weights: Array, held_out: Array, strata: Array | None = None) -> Fits:
    rows = torch.tensor([row for span in sets for row in span], dtype=torch.int64)
    return Fits(
        tuple(sets),
        rows,
        torch.tensor(weights),
        torch.tensor(held_out),
        None if strata is None else torch.tensor(strata),
    )


def on_device(plan: Plan, device: torch.device) -> Plan:
    """A copy of `Fits` or of a `Contrast` with its tensors on `device`."""
    tensors = {name: to_device(value, device) for name, value in vars(plan).items() if isinstance(value, Tensor)}
    fits = {"fits": on_device(plan.fits, device)} if isinstance(plan, Contrast) else {}
    return replace(plan, **tensors, **fits)  # type: ignore[arg-type]


def _number(ids: Sequence[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(id_, len(numbers)) for id_ in ids])


def _signed(concept: Array, negatives: Array) -> Array:
    return np.hstack(
        [sign * side / side.sum(1, keepdims=True).clip(1) for sign, side in ((0.5, concept), (-0.5, negatives))]
    )


def _thin(counts: Array, wanted: Array, rng: np.random.Generator) -> Array:
    """Draw `wanted` examples, or all if there are no more, from each row of `counts` without replacement."""
    rows = zip(counts, np.minimum(wanted, counts.sum(1)), strict=True)
    return np.array([rng.multivariate_hypergeometric(row, number, method="count") for row, number in rows])


def _folds(kind: Array, seed: int) -> Array:
    """A fold for each group, spread evenly over both sides.

    Sides of equal size get the same pattern, so an example and its matched negative are held out together.
    """
    fold_of = np.zeros_like(kind)
    shared = int((kind == 3).sum())
    count = min(FOLDS, shared + min(int((kind == 1).sum()), int((kind == 2).sum())))
    for which in np.unique(kind):
        members = np.flatnonzero(kind == which)
        turns = np.random.default_rng([seed, 6]).permutation(len(members))
        fold_of[members] = (turns + (0 if which == 3 else shared)) % count
    return fold_of
