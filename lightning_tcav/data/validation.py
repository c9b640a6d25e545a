"""The validation loader: a few of its items, what its dataset says of itself, and which examples count."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, default_collate

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Batch, Item
from lightning_tcav.data.layout import rows_of
from lightning_tcav.data.worker import Reading, read_apart, read_here
from lightning_tcav.errors import TCAVError

Collate = Callable[[list[Item]], Batch]
SAMPLE_SIZE = 128  # Enough to tell the inputs' range, and to catch most mistakes in the labels before training.
_NAME = "The validation data"


@dataclass(frozen=True)
class ValidationData:
    """A DataLoader, or any other source of batches, as one rank sees it. Nothing here advances or changes it."""

    loader: object

    @property
    def dataset(self) -> object:
        return getattr(self.loader, "dataset", self.loader)

    @property
    def collate(self) -> Collate:
        return self.loader.collate_fn if loaders.collates(self.loader) else default_collate

    @property
    def batch_size(self) -> int:
        return getattr(getattr(self.loader, "batch_sampler", None), "batch_size", None) or 32

    @property
    def size(self) -> int | None:
        """How many examples there are on all ranks, if the loader says."""
        return len(loaders.population(self.loader)) if loaders.is_indexed(self.loader) else None

    def sample(self, delivered: Batch | None, seed: int) -> list[Item]:
        """Some items, to show what an example looks like before collation."""
        if loaders.is_indexed(self.loader):
            indices = loaders.population(self.loader)
            picks = np.random.default_rng(seed).choice(len(indices), min(SAMPLE_SIZE, len(indices)), replace=False)
            try:
                return self.items_at([indices[pick] for pick in picks])
            except TCAVError:  # Only this process can read it, and it cannot be copied.
                if delivered is None or self.collate is not default_collate:
                    raise
        if self.collate is default_collate:  # A stream may be fed from outside, where even a fork would use it up.
            return [] if delivered is None else rows_of(delivered)[:SAMPLE_SIZE]
        return read_apart(self._reading(None), _NAME, lambda _: min(SAMPLE_SIZE, self.batch_size))

    def items_at(self, indices: Sequence[int]) -> list[Item]:
        if loaders.is_plain_data(self.dataset):
            return read_here(self._reading(indices), lambda _: len(indices))
        return read_apart(self._reading(indices), _NAME, lambda _: len(indices))

    def counted(self, start: int, size: int, batch_index: int) -> NDArray[np.bool_]:
        """Which of this rank's examples from position `start` on are not the sampler's padding."""
        sampler = loaders.sampler_of(self.loader)
        if not isinstance(sampler, DistributedSampler):
            return np.ones(size, dtype=bool)
        positions = np.arange(start, start + size) if loaders.collates(self.loader) else np.full(size, batch_index)
        # The sampler deals examples out in turn, and evens out the last round with repeats.
        return positions * sampler.num_replicas + sampler.rank < len(cast(Sized, sampler.dataset))

    def attribute(self, name: str) -> object:
        return dataset_attribute(self.dataset, name)

    def _reading(self, indices: Sequence[int] | None) -> Reading:
        return Reading(self.dataset, indices, worker_init=getattr(self.loader, "worker_init_fn", None))


def dataset_attribute(dataset: object, name: str) -> object:
    """An attribute of a dataset, looking through subsets and concatenations whose parts agree on it."""
    if (value := getattr(dataset, name, None)) is not None:
        return value
    if type(dataset) is Subset:
        return dataset_attribute(dataset.dataset, name)
    if type(dataset) is ConcatDataset:
        values = [dataset_attribute(part, name) for part in dataset.datasets]
        return values[0] if len(set(map(repr, values))) == 1 else None
    return None
