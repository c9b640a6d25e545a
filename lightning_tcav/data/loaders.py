"""Reading a DataLoader's examples without running it, which would start workers and advance generators."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_tcav.data.batches import rows_of
from lightning_tcav.errors import TCAVError

SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def pick(loaders: Any, index: int) -> Any:
    """One loader from what a `val_dataloader` hook may return: a loader, a list or a dict."""
    flat = tree_leaves(getattr(loaders, "iterables", loaders))
    if index >= len(flat):
        raise TCAVError(f"`dataloader_idx` is {index}, but the loaders run from 0 to {len(flat) - 1}.")
    return flat[index]


def collates(loader: Any) -> bool:
    """Whether `loader` builds batches from items, as opposed to handing on ready-made batches."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def is_indexed(loader: Any) -> bool:
    return collates(loader) and not isinstance(loader.dataset, IterableDataset)


def sampler_of(loader: Any) -> Any:
    if collates(loader):
        return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    return getattr(loader, "sampler", None)


def users_sampler(loader: Any) -> Any:
    """The sampler from before Lightning wrapped it to share it among ranks."""
    sampler = sampler_of(loader)
    return getattr(sampler.dataset, "_sampler", sampler) if isinstance(sampler, DistributedSampler) else sampler


def population(loader: DataLoader[Any]) -> Sequence[int]:
    """The dataset indices that `loader` draws from, over all ranks, in ascending order."""
    sampler = users_sampler(loader)
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, (SequentialSampler, *SHUFFLING)):
        return range(len(getattr(sampler, "data_source", loader.dataset)))  # type: ignore[arg-type]
    return np.unique(np.hstack(list(sampler))).tolist()


def items_of(loader: Any) -> Iterator[Any]:
    if is_indexed(loader):
        return (loader.dataset[index] for index in population(loader))
    if collates(loader):
        return iter(loader.dataset)
    return (row for batch in loader for row in rows_of(batch))


def in_order(loader: DataLoader[Any], batch_size: int) -> DataLoader[Any]:
    """A loader over the same examples that neither shuffles nor shares them among ranks."""
    return DataLoader(
        loader.dataset,
        batch_size=batch_size,
        sampler=population(loader),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        pin_memory=loader.pin_memory,
    )


def is_columns(source: Any) -> bool:
    """Whether `source` holds one array per field, as `(inputs, labels)` or a tokenizer's output do."""
    if isinstance(source, tuple) and source and all(isinstance(field, Tensor | np.ndarray) for field in source):
        shapes = {tuple(field.shape) for field in source}
        return len({shape[:1] for shape in shapes}) == 1 and (len(shapes) > 1 or len(source) <= 2)
    return isinstance(source, Mapping)
