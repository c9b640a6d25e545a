"""Turning whatever holds a concept's examples into a list of items."""

from collections.abc import Iterable, Sized
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Item, bytes_of
from lightning_tcav.data.layout import rows_of
from lightning_tcav.data.preprocessing import Preprocessing
from lightning_tcav.data.worker import Reading, read_apart, read_here
from lightning_tcav.errors import TCAVError

MAX_EXAMPLES = 100_000


def read_items(source: object, preprocessing: Preprocessing) -> list[Item]:
    """All items of `source`, which is left as it was."""
    owner = preprocessing.owner
    if isinstance(source, list) and source and hasattr(source[0], "data_iter"):  # Captum's random concepts.
        return [item for concept in source for item in read_items(concept.data_iter, preprocessing)]
    reading = replace(_reading_of(preprocessing.files_of(source), owner), prepare=preprocessing)
    if reading.indices is not None and len(reading.indices) > MAX_EXAMPLES:
        raise _too_many(owner, MAX_EXAMPLES)
    dataset = reading.dataset
    if loaders.is_plain_data(dataset) and not (
        isinstance(dataset, list | tuple) and any(map(preprocessing.applies_to, dataset))
    ):
        items = read_here(reading, lambda first: _limit(first) + 1)
    else:
        items = read_apart(reading, owner, lambda first: _limit(first) + 1)
    if isinstance(source, DataLoader) and not loaders.collates(source):
        items = [row for batch in items for row in rows_of(batch)]
    if not items:
        raise TCAVError(f"{owner} is empty. Give it examples; 30 or more work well.")
    if len(items) > _limit(items[0]):
        raise _too_many(owner, _limit(items[0]))
    return items


def _reading_of(source: object, owner: str) -> Reading:
    if loaders.collates(source):
        indices = loaders.population(source) if loaders.is_indexed(source) else None
        return Reading(source.dataset, indices, worker_init=source.worker_init_fn)
    if isinstance(source, DataLoader):  # Its dataset gives whole batches.
        is_stream = isinstance(source.dataset, IterableDataset)
        keys = None if is_stream else loaders.keys_of(source)
        return Reading(source.dataset, keys, worker_init=source.worker_init_fn)
    if loaders.is_columns(source):
        source = rows_of(source)
    elif isinstance(source, Tensor):
        source = source.detach().cpu()
    elif hasattr(source, "__array__"):
        source = _as_numbers(source, owner)
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        return Reading(source, range(len(source)))
    if isinstance(source, Iterable):
        return Reading(source)
    raise TCAVError(
        f"{owner} is a {type(source).__name__}. Give a tensor, array, list, Dataset, DataLoader or image folder."
    )


def _as_numbers(source: object, owner: str) -> np.ndarray:
    if not isinstance(source, pd.DataFrame):
        return np.asarray(source)
    if texts := list(source.select_dtypes(exclude=["number", "bool"]).columns):
        raise TCAVError(
            f"{owner} is a DataFrame whose columns {texts} are not numbers. Encode it as the validation set is, "
            "for instance by passing it through the same Dataset class."
        )
    return np.asarray(source.to_numpy(dtype=float, na_value=np.nan) if len(set(source.dtypes)) > 1 else source)


def _limit(item: Item) -> int:
    return min(MAX_EXAMPLES, int(psutil.virtual_memory().total) // 4 // max(bytes_of(item), 1))


def _too_many(owner: str, limit: int) -> TCAVError:
    return TCAVError(f"{owner} has more than {limit:,} examples. Pass a subset; a few hundred are plenty.")
