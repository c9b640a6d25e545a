"""The validation set: a sample of it, and which examples of each batch count."""

import hashlib
import heapq
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, default_collate

from lightning_tcav.data import loaders
from lightning_tcav.data.batches import leaves
from lightning_tcav.engine.ranks import Ranks
from lightning_tcav.errors import TCAVError


class ValidationData:
    """A validation loader, as one rank sees it.

    Args:
        loader: A DataLoader, or any collection of batches that can be iterated more than once.
        ranks: The processes that share the work.
        max_batches: Where validation stops, which may be the only end that a stream has.
    """

    def __init__(self, loader: Any, ranks: Ranks, max_batches: int | None = None) -> None:
        if isinstance(loader, Iterator):
            raise TCAVError("The validation data is an iterator, which can be read only once. Use a DataLoader.")
        self.loader, self.ranks, self._max_batches = loader, ranks, max_batches
        self.dataset = getattr(loader, "dataset", loader)
        self.collate = loader.collate_fn if loaders.collates(loader) else default_collate
        self.batch_size: int = getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 32
        self._repeated = False

    def sample(self, size: int, seed: int) -> list[Any]:
        """A uniform sample of the whole validation set, in random order and the same on every rank."""
        rng = np.random.default_rng(seed)
        with self.ranks.together():
            if loaders.is_indexed(self.loader):
                indices = loaders.population(self.loader)
                picks = rng.choice(len(indices), min(size, len(indices)), replace=False)
                items = [self.dataset[indices[pick]] for pick in picks]
            else:
                items = heapq.nsmallest(size, self.items(), key=lambda _: rng.random())
            if not items:
                raise TCAVError("The validation data is empty. Give it at least one example.")
            digest = _digest(items) if self.ranks.size > 1 else ""
        shared = isinstance(loaders.sampler_of(self.loader), DistributedSampler)
        if len(set(self.ranks.gather(digest))) > 1:  # Each rank has its own part of the data, or its own noise.
            own = items[self.ranks.rank :: self.ranks.size] if shared else items[: -(-size // self.ranks.size)]
            return [item for part in self.ranks.gather(own) for item in part]
        self._repeated = not shared
        return items

    def items(self) -> Iterator[Any]:
        bounded = self._max_batches is not None and not loaders.is_indexed(self.loader)
        limit = (self._max_batches or 0) * self.batch_size if bounded else None
        return islice(loaders.items_of(self.loader), limit)

    def counted(self, start: int, size: int, batch_index: int) -> NDArray[np.bool_]:
        """Which of this rank's examples from position `start` on are not also counted by another rank."""
        sampler = loaders.sampler_of(self.loader)
        if not isinstance(sampler, DistributedSampler):
            return np.full(size, not self._repeated or self.ranks.rank == 0)
        positions = np.arange(start, start + size) if loaders.collates(self.loader) else np.full(size, batch_index)
        # The sampler deals examples out in turn, and evens out the last round with repeats.
        return positions * sampler.num_replicas + sampler.rank < len(sampler.dataset)  # type: ignore[arg-type, operator]

    @cached_property
    def order(self) -> NDArray[np.int64] | None:
        """The dataset index at each position of this rank's stream, or `None` if there are no indices."""
        if not loaders.is_indexed(self.loader):
            return None
        shuffled = isinstance(loaders.users_sampler(self.loader), loaders.SHUFFLING)
        if not (shuffled or getattr(loaders.sampler_of(self.loader), "shuffle", False)):
            first, second = (np.hstack(list(self.loader.batch_sampler)) for _ in range(2))
            if np.array_equal(first, second):
                return first
        raise TCAVError(
            "`max_per_class` and `audit` must know which example is which, but the validation loader "
            "shuffles. Build it with shuffle=False."
        )

    def attribute(self, name: str) -> Any:
        """An attribute of the dataset, looking through subsets and concatenations whose parts agree on it."""

        def find(dataset: Any) -> Any:
            if (value := getattr(dataset, name, None)) is not None:
                return value
            if type(dataset) is Subset:
                return find(dataset.dataset)
            if type(dataset) is ConcatDataset:
                values = [find(part) for part in dataset.datasets]
                return values[0] if len(set(map(repr, values))) == 1 else None
            return None

        return find(self.dataset)


def _digest(items: list[Any]) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for leaf in leaves(items, (torch.Tensor, np.ndarray, str, Number)):
        digest.update(np.asarray(leaf.detach().cpu().float() if torch.is_tensor(leaf) else leaf).tobytes())
    return digest.hexdigest()
