"""The seeded choice of validation examples for the pool and for scoring.

Each example gets a random key from its own contents and the seed, and those with the lowest keys are chosen. So
the choice does not depend on the order, the batches or the number of ranks, and an example that is not among the
lowest so far can be dropped at once.
"""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_tcav.data.layout import Rows

MIN_PER_CLASS = 10
PER_VALUE = 50  # Examples kept for each value of a column, however rare it is.
BYSTANDERS = 128  # Examples of no target, which reliance needs for its other half.
MAX_RARE = 1000  # Of those, over all columns.
PAIRS = 100  # Edited examples that a CAV is fitted on.
Keys = NDArray[np.uint64]
Chosen = NDArray[np.bool_]


def keys_of(hashes: Rows, seed: int) -> Keys:
    """Equal examples get different keys, or a common one would crowd out all the others."""
    repeats = pd.Series(hashes).groupby(hashes).cumcount().to_numpy()
    return _scramble(_scramble(hashes.view(np.uint64) + np.uint64(seed)) + repeats.astype(np.uint64))


def lowest(keys: Keys, count: int) -> Rows:
    """The examples with the lowest keys, in the order of those."""
    return np.argsort(keys, kind="stable")[:count]


def lowest_among(keys: Keys, eligible: Chosen, count: int) -> Rows:
    candidates = np.flatnonzero(eligible)
    return candidates[lowest(keys[candidates], count)]


def lowest_per_stratum(keys: Keys, examples: Rows, strata: Rows, cap: int | None, total: int | None = None) -> Chosen:
    """Choose, from each stratum, the `cap` examples with the lowest keys. An example may be in several.

    Args:
        examples, strata: Pairs of an example and a stratum that it is in.
        total: If given, the cap is the largest that chooses no more than this, but `MIN_PER_CLASS` at least.
    """
    order = np.lexsort((keys[examples], strata))
    place = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    if total is not None and total < len(place):
        cap = min(max(int(np.partition(place, total)[total]), MIN_PER_CLASS), cap or len(place))
    chosen = np.zeros(len(keys), dtype=bool)
    chosen[examples[order if cap is None else order[place < cap]]] = True
    return chosen


def _scramble(values: Keys) -> Keys:
    """SplitMix64's finaliser: close inputs give unrelated outputs."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
