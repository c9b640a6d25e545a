"""Turning whatever holds a concept's examples into a list of items."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_tcav.data import loaders
from lightning_tcav.data.batches import leaves, main_input, rows_of
from lightning_tcav.data.folders import image_files, open_image
from lightning_tcav.errors import TCAVError

MAX_EXAMPLES = 100_000


def read_items(source: Any, owner: str, like: Any, transform: Callable[..., Any] | None) -> list[Any]:
    """All items of `source`. Pictures are preprocessed to resemble the validation item `like`."""
    if isinstance(source, str | os.PathLike):
        source = image_files(source, owner)
    items = (_preprocess(item, owner, main_input(like), transform) for item in _iterate(source, owner))
    first = list(islice(items, 1))
    if not first:
        raise TCAVError(f"{owner} is empty. Give it examples; 30 or more work well.")
    item_bytes = sum(leaf.nbytes for leaf in leaves(first, (Tensor, np.ndarray)))
    limit = min(MAX_EXAMPLES, psutil.virtual_memory().total // 4 // max(item_bytes, 1))
    too_many = hasattr(source, "__len__") and not isinstance(source, DataLoader) and len(source) > limit
    if too_many or len(read := list(islice(chain(first, items), limit + 1))) > limit:
        raise TCAVError(f"{owner} has more than {limit:,} examples. Pass a subset; a few hundred are plenty.")
    return read


def _iterate(source: Any, owner: str) -> Iterable[Any]:
    if isinstance(source, DataLoader):
        return loaders.items_of(source)
    if isinstance(source, list) and source and hasattr(source[0], "data_iter"):  # Captum's random concepts.
        return chain.from_iterable(_iterate(concept.data_iter, owner) for concept in source)
    if loaders.is_columns(source):
        return rows_of(source)
    if isinstance(source, Tensor):
        return source.detach().cpu()
    if hasattr(source, "__array__"):
        return np.asarray(source)
    if hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        return (source[index] for index in range(len(source)))
    if isinstance(source, Iterable):
        return source
    raise TCAVError(
        f"{owner} is a {type(source).__name__}. Give a tensor, array, list, Dataset, DataLoader or image folder."
    )


def _preprocess(item: Any, owner: str, like: Any, transform: Callable[..., Any] | None) -> Any:
    if isinstance(item, tuple) and isinstance(item[0], Path | Image.Image):
        return (_preprocess(item[0], owner, like, transform), *item[1:])
    if not isinstance(item, Path | Image.Image):
        return item
    shape = list(getattr(like, "shape", ()))
    grey = getattr(like, "mode", None) == "L" or len(shape) == 2 or (len(shape) == 3 and 1 in (shape[0], shape[2]))
    mode = "L" if grey else "RGB"
    image = open_image(item, mode, owner) if isinstance(item, Path) else item.convert(mode)
    if transform is None:
        if isinstance(like, Image.Image):  # The validation loader's collate_fn does the preprocessing.
            return image
        raise TCAVError(
            f"{owner} holds images, but the validation dataset has no `transform` to copy. "
            "Pass `transform=` with the preprocessing that validation images get."
        )
    try:
        result = transform(image)
    except Exception as error:
        raise TCAVError(
            f"{owner}: the transform failed on {str(item)!r} ({error}). "
            "Pass a `transform=` that takes a PIL image and returns a model input."
        ) from error
    return dict(result) if isinstance(result, Mapping) else result
