"""Turning whatever holds a concept's examples into a list of items."""

import os
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_tcav.data import loaders
from lightning_tcav.data.fields import Item, bytes_of, fields_of
from lightning_tcav.data.folders import image_files, open_image
from lightning_tcav.data.layout import rows_of
from lightning_tcav.data.worker import Reading, read_apart, read_here
from lightning_tcav.errors import TCAVError

MAX_EXAMPLES = 100_000
Transform = Callable[..., object]


@dataclass(frozen=True)
class Preprocessing:
    """Turns a picture, or its path, into an input like `like`. Other items pass through."""

    owner: str
    like: object
    transform: Transform | None

    def __call__(self, item: Item) -> Item:
        if isinstance(item, tuple) and _is_picture(item):
            return (self(item[0]), *item[1:])
        if not isinstance(item, Path | Image.Image):
            return item
        shape = list(getattr(self.like, "shape", ()))
        has_one_channel = len(shape) == 2 or (len(shape) == 3 and 1 in (shape[0], shape[2]))
        mode = "L" if has_one_channel or getattr(self.like, "mode", None) == "L" else "RGB"
        image = open_image(item, mode, self.owner) if isinstance(item, Path) else item.convert(mode)
        if self.transform is None:
            if isinstance(self.like, Image.Image):  # The validation loader's collate_fn does the preprocessing.
                return image
            raise TCAVError(
                f"{self.owner} holds images, but the validation dataset has no `transform` to copy. "
                "Pass `transform=` with the preprocessing that validation images get."
            )
        try:
            return self.transform(image)
        except Exception as error:
            raise TCAVError(
                f"{self.owner}: the transform failed on {str(item)!r} ({error}). "
                "Pass a `transform=` that takes a PIL image and returns a model input."
            ) from error


def read_items(source: object, preprocessing: Preprocessing) -> list[Item]:
    """All items of `source`, which is left as it was."""
    owner = preprocessing.owner
    if isinstance(source, list) and source and hasattr(source[0], "data_iter"):  # Captum's random concepts.
        return [item for concept in source for item in read_items(concept.data_iter, preprocessing)]
    reading = replace(_reading_of(source, owner), prepare=preprocessing)
    if reading.indices is not None and len(reading.indices) > MAX_EXAMPLES:
        raise _too_many(owner, MAX_EXAMPLES)
    dataset = reading.dataset
    if loaders.is_plain_data(dataset) and not (isinstance(dataset, list | tuple) and any(map(_is_picture, dataset))):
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
    if isinstance(source, str | os.PathLike):
        source = image_files(source, owner)
    elif loaders.is_columns(source):
        source = rows_of(source)
    elif isinstance(source, Tensor):
        source = source.detach().cpu()
    elif hasattr(source, "__array__"):
        source = np.asarray(source)
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        return Reading(source, range(len(source)))
    if isinstance(source, Iterable):
        return Reading(source)
    raise TCAVError(
        f"{owner} is a {type(source).__name__}. Give a tensor, array, list, Dataset, DataLoader or image folder."
    )


def _is_picture(item: Item) -> bool:
    return isinstance(next(iter(fields_of(item).values()), None), Path | Image.Image)


def _limit(item: Item) -> int:
    return min(MAX_EXAMPLES, int(psutil.virtual_memory().total) // 4 // max(bytes_of(item), 1))


def _too_many(owner: str, limit: int) -> TCAVError:
    return TCAVError(f"{owner} has more than {limit:,} examples. Pass a subset; a few hundred are plenty.")
