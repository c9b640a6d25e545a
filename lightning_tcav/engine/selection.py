"""Which validation examples are scored under a cap, and which subgroup each belongs to."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data import loaders
from lightning_tcav.data.validation import ValidationData
from lightning_tcav.errors import TCAVError


def capped(data: ValidationData, cap: int, seed: int, members_of: Callable[[Any], Tensor]) -> NDArray[np.bool_]:
    """For each dataset index, whether it is in a uniform draw of at most `cap` examples per target.

    It reads the validation set once. Choosing by index makes every rank agree, and lets later validations
    skip examples without asking the device for their labels.
    """
    if data.order is None:
        raise TCAVError("`max_per_class` needs a dataset with indices. For a stream, use `limit_val_batches`.")
    indices = np.asarray(loaders.population(data.loader))
    targets: list[list[int]] = []
    for batch in loaders.in_order(data.loader, data.batch_size):
        targets += [np.flatnonzero(row).tolist() for row in members_of(batch).cpu().numpy()]
    chosen, taken = np.zeros(indices.max() + 1, dtype=bool), Counter[int]()
    frequency = Counter(target for row in targets for target in row)
    shuffled = np.random.default_rng([seed, 7]).permutation(len(indices))
    # With several labels each, examples of common targets must not use up a rare one's chance.
    for position in sorted(shuffled, key=lambda i: min((frequency[target] for target in targets[i]), default=0)):
        if any(taken[target] < cap for target in targets[position]):
            chosen[indices[position]] = True
            taken.update(targets[position])
    return chosen


def subgroup_reader(field: Any) -> Callable[[Any, int], NDArray[np.str_]] | None:
    """A function from a batch and its size to each example's subgroup."""

    def read(batch: Any, size: int) -> NDArray[np.str_]:
        try:
            values = field(batch) if callable(field) else batch[field]
        except (LookupError, TypeError) as error:
            fields = list(batch) if hasattr(batch, "keys") else list(range(len(batch)))
            raise TCAVError(f"`subgroups` failed on a batch ({error!r}). Its fields are {fields}.") from error
        names = np.array(values.tolist() if torch.is_tensor(values) else values).astype(str)
        if names.size != size:
            raise TCAVError(f"`subgroups` gave {names.size} values for {size} examples. Name a field with one each.")
        return names.reshape(size)

    return None if field is None else read
