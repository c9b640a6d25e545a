"""The file that an example came from, where its dataset or its batch says."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence

from torch.utils.data import ConcatDataset, Subset

from lightning_tcav.data.fields import Batch, fields_of

# torchvision's folders have `samples`, and MONAI's datasets `data`.
_LISTS = ("samples", "paths", "image_paths", "files", "filenames", "images", "data")
_KEYS = ("path", "paths", "image_path", "file", "filename", "file_name", "filepath", "file_path")


def path_in_dataset(dataset: object, index: int) -> str | None:
    if isinstance(dataset, Subset):
        return path_in_dataset(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return path_in_dataset(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    for name in _LISTS:
        entries = getattr(dataset, name, None)
        if isinstance(entries, list | tuple) and len(entries) == len(dataset):  # type: ignore[arg-type]
            entry = entries[index]
            parts = (
                entry.values() if isinstance(entry, Mapping) else entry if isinstance(entry, tuple | list) else [entry]
            )
            if path := next((part for part in parts if _is_path(part)), None):
                return _as_text(path)
    return None


def paths_in_batch(batch: Batch, size: int) -> list[str | None]:
    for path, field in fields_of(batch).items():
        if path and path[-1] in _KEYS and isinstance(field, Sequence) and len(field) == size:
            return [_as_text(value) if isinstance(value, str | os.PathLike) else None for value in field]
    return [None] * size


def _is_path(value: object) -> bool:
    """A dataset's `data` may as well hold sentences."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.splitext(value)[1][1:].isalnum())


def _as_text(path: str | os.PathLike[str]) -> str:
    """A spreadsheet would run a name such as `=a.png` as a formula. `./=a.png` is the same file."""
    text = os.fspath(path)
    return os.path.join(".", text) if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
