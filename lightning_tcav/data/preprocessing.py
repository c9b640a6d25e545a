"""Turning pictures and their paths into model inputs, the way the validation set does its own."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from lightning_tcav.data.fields import Item
from lightning_tcav.data.folders import image_files, open_image
from lightning_tcav.data.roles import Roles
from lightning_tcav.data.validation import dataset_attribute
from lightning_tcav.errors import TCAVError

Transform = Callable[..., object]
_VOLUMES = (".npy", ".npz", ".nrrd", ".mha", ".mhd")


@dataclass(frozen=True)
class Preprocessing:
    """Items that are not pictures pass through."""

    owner: str
    like: object  # A validation item's main input.
    transform: Transform | None
    loader: Transform | None  # The dataset's own way from a path to a picture.
    suffixes: tuple[str, ...]
    record: object  # For MONAI: one of the dataset's items before its transform, such as {"image": path, "label": 1}.

    @classmethod
    def of(cls, owner: str, like: object, dataset: object, transform: Transform | None) -> "Preprocessing":
        plural = dataset_attribute(dataset, "transforms")  # In torchvision, that one takes the target too.
        own = dataset_attribute(dataset, "transform") or (plural if _library(plural) == "albumentations" else None)
        transform = transform or cast(Transform | None, own)
        loader = loader if callable(loader := dataset_attribute(dataset, "loader")) else None
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        records = getattr(dataset, "data", None) if _library(transform) == "monai" else None
        suffixes = tuple(cast(Sequence[str], getattr(dataset, "extensions", None) or ()))
        suffixes += _VOLUMES if _library(transform) == "monai" else ()
        return cls(owner, like, transform, loader, suffixes, records[0] if isinstance(records, Sequence) else None)

    def folder_files(self, folder: str | os.PathLike[str]) -> list[Path]:
        return image_files(folder, self.owner, self.suffixes)

    def files_of(self, source: object) -> object:
        """A folder or a list of file names as paths. Strings stay text if validation inputs are."""
        if isinstance(source, str | os.PathLike):
            return self.folder_files(source)
        names = source.tolist() if hasattr(source, "tolist") and np.ndim(source) == 1 else source  # type: ignore[arg-type]
        if isinstance(self.like, str) or not isinstance(names, list | tuple) or not names:
            return source
        if not all(isinstance(name, str | os.PathLike) for name in names):
            return source
        paths = [Path(name).expanduser() for name in names]
        if absent := [path for path in paths if not os.path.isfile(path)]:
            raise TCAVError(
                f"{self.owner}: there is no file {str(absent[0])[:200]!r}. Validation inputs are not text, so strings "
                "are read as paths; a name in `negatives` must be a concept's."
            )
        return paths

    def applies_to(self, item: Item) -> bool:
        if isinstance(item, Mapping) and isinstance(self.record, Mapping):
            return isinstance(item.get(self._record_key), str | Path)
        return isinstance(item[0] if isinstance(item, tuple) and item else item, Path | Image.Image)

    def __call__(self, item: Item) -> Item:
        if not self.applies_to(item):
            return item
        if isinstance(item, tuple):
            return (self(item[0]), *item[1:])
        if isinstance(self.like, str | os.PathLike) and isinstance(item, Path):  # The collate_fn or the step opens it.
            return type(self.like)(item)  # type: ignore[call-arg]
        if self.transform is None and self.loader is None and not isinstance(self.like, Image.Image):
            raise TCAVError(
                f"{self.owner} holds images, but the validation dataset has no `transform` to copy. "
                "Pass `transform=` with the preprocessing that validation images get."
            )
        try:
            return self._transformed(item)
        except TCAVError:
            raise
        except Exception as error:
            raise TCAVError(
                f"{self.owner}: cannot read the image {str(item)!r}, or the transform failed on it ({error}). Replace "
                "or remove it, or pass a `transform=` that takes a PIL image and returns a model input."
            ) from error

    @property
    def _record_key(self) -> object:
        return Roles().main_path(self.record)[0]

    def _transformed(self, item: Item) -> Item:
        if self.transform is None:
            return self._decoded(item)
        library = _library(self.transform)
        if library == "albumentations":
            return cast(Mapping[str, object], self.transform(image=np.asarray(self._decoded(item))))["image"]
        if library != "monai" or self.loader:
            return self.transform(self._decoded(item))
        # MONAI's transforms open the file themselves, unless the dataset holds arrays.
        if isinstance(item, Mapping):
            return self.transform({**cast(Mapping[object, object], self.record), **item})
        usual = self.record[self._record_key] if isinstance(self.record, Mapping) else self.record
        value = (
            str(item)
            if isinstance(usual, str | Path | None) and isinstance(item, Path)
            else np.asarray(self._decoded(item))
        )
        if not isinstance(self.record, Mapping):
            return self.transform(value)
        return {
            self._record_key: cast(Mapping[object, object], self.transform({**self.record, self._record_key: value}))[
                self._record_key
            ]
        }

    def _decoded(self, item: Item) -> object:
        if isinstance(item, Path) and self.loader:
            loaded = self.loader(str(item))
            return loaded[0] if isinstance(loaded, tuple) else loaded  # MONAI's may add the file's metadata.
        shape = list(getattr(self.like, "shape", ()))
        has_one_channel = len(shape) == 2 or (len(shape) == 3 and 1 in (shape[0], shape[2]))
        mode = "L" if has_one_channel or getattr(self.like, "mode", None) == "L" else "RGB"
        return open_image(item, mode, self.owner) if isinstance(item, Path) else cast(Image.Image, item).convert(mode)


def _library(transform: object) -> str:
    return type(transform).__module__.partition(".")[0]
