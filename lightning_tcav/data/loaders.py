"""Looking at a DataLoader without running it, which would start workers and advance generators."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import TypeGuard, cast

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_tcav.compat.lightning import wrapped_sampler
from lightning_tcav.data.fields import Item, fields_of
from lightning_tcav.data.layout import Rows
from lightning_tcav.data.objects import independent_copy
from lightning_tcav.errors import TCAVError

SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def listed(loaders: object) -> list[object]:
    """The loaders in what a `val_dataloader` hook may return: one loader, a list or a dict."""
    return list(fields_of(getattr(loaders, "iterables", loaders)).values())


def pick(loaders: object, index: int) -> object:
    flat = listed(loaders)
    if index >= len(flat):
        raise TCAVError(f"`dataloader_idx` is {index}, but the loaders run from 0 to {len(flat) - 1}.")
    return flat[index]


def collates(loader: object) -> TypeGuard[DataLoader[Item]]:
    """Whether `loader` builds batches from items, as opposed to handing on ready-made batches."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def is_indexed(loader: object) -> TypeGuard[DataLoader[Item]]:
    return collates(loader) and not isinstance(loader.dataset, IterableDataset)


def is_plain_data(dataset: object) -> bool:
    """Whether reading `dataset` runs none of the user's code, and so cannot change it."""
    if type(dataset) is Subset:
        return is_plain_data(dataset.dataset)
    return isinstance(dataset, Tensor | np.ndarray) or type(dataset) in (TensorDataset, list, tuple)


def sampler_of(loader: object) -> object:
    if collates(loader):
        return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)
    return getattr(loader, "sampler", None)


def users_sampler(loader: object) -> object:
    """The sampler from before Lightning wrapped it to share it among ranks."""
    sampler = sampler_of(loader)
    return wrapped_sampler(sampler) if isinstance(sampler, DistributedSampler) else sampler


def population(loader: DataLoader[Item]) -> Sequence[int]:
    """The dataset indices that `loader` draws from, over all ranks, in ascending order."""
    sampler = users_sampler(loader)
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    if isinstance(sampler, (DistributedSampler, SequentialSampler, *SHUFFLING)):
        return range(len(cast(Sized, getattr(sampler, "data_source", loader.dataset))))
    return cast(list[int], np.unique(_draws(sampler, loader.dataset, 1)[0]).tolist())


def keys_of(loader: DataLoader[Item]) -> list[int]:
    """What a loader that makes no batches of its own asks its dataset for."""
    return list(independent_copy(loader.sampler, shared=[loader.dataset]))


def fixed_order(loader: object) -> Rows | None:
    """The dataset index at each position of this rank's batches, or `None` if that changes or there are none."""
    if not is_indexed(loader) or isinstance(users_sampler(loader), SHUFFLING):
        return None
    if getattr(sampler_of(loader), "shuffle", False):
        return None
    first, second = _draws(loader.batch_sampler, loader.dataset, 2)
    return first if np.array_equal(first, second) else None


def in_order(loader: DataLoader[Item], batch_size: int) -> DataLoader[Item]:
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


def is_columns(source: object) -> bool:
    """Whether `source` holds one array per field, as `(inputs, labels)` or a tokenizer's output do."""
    if isinstance(source, tuple) and source and all(isinstance(field, Tensor | np.ndarray) for field in source):
        shapes = {tuple(field.shape) for field in source}
        return len({shape[:1] for shape in shapes}) == 1 and (len(shapes) > 1 or len(source) <= 2)
    return isinstance(source, Mapping)


def _draws(sampler: object, dataset: object, epochs: int) -> list[Rows]:
    """The indices of some epochs, from a copy of the sampler, since it may have a generator or count epochs."""
    twin = cast(Iterable[object], independent_copy(sampler, shared=[dataset]))
    return [np.hstack([np.empty(0, np.int64), *map(np.asarray, twin)]).astype(np.int64) for _ in range(epochs)]
