"""The classes of a concept's examples: given with `labels=`, or plainly carried by the examples themselves."""

import os
from collections.abc import Sequence, Sized
from numbers import Real
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lightning_tcav.data.conforming import Template
from lightning_tcav.data.fields import Item, map_fields, node_at
from lightning_tcav.data.validation import dataset_attribute
from lightning_tcav.errors import TCAVError, suggest


def given_labels(labels: object, count: int, owner: str) -> list[object]:
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    values = [values] * count if isinstance(values, str | Real) else list(cast(Sequence[object], values))
    if len(values) != count:
        raise TCAVError(f"{owner} has {count} examples but {len(values)} `labels`. Give one class for each.")
    return values


def carried_labels(
    source: object,
    files: Sequence[Path],
    items: Sequence[Item],
    template: Template,
    validation: object,
    class_names: Sequence[str],
) -> list[object] | None:
    """The labels of `items`, only if they are surely the task's and not a dummy or a concept folder's index."""
    if isinstance(source, str | os.PathLike):
        root = Path(source).expanduser()
        return _as_classes([file.relative_to(root).parts[0] for file in files], class_names)
    if len(template.labels) != 1:
        return None
    (path,), dataset = template.labels, getattr(source, "dataset", source) if hasattr(source, "batch_size") else source
    labels = [template.align(item).get(path) for item in items]
    if any(label is None for label in labels):
        return None
    if _root(dataset) is _root(validation):
        return labels
    if isinstance(own_names := dataset_attribute(dataset, "classes"), Sized):
        names = [str(name) for name in cast(Sequence[object], own_names)]
        if names == list(class_names):
            return labels
        is_indexed = dataset_attribute(dataset, "target_transform") is None and all(type(x) is int for x in labels)
        return _as_classes([names[cast(int, label)] for label in labels], class_names) if is_indexed else None
    is_alike = isinstance(dataset, Subset) and type(_root(dataset)) is type(_root(validation))
    return labels if is_alike and len({repr(label) for label in labels}) > 1 else None


def with_label(item: Item, label: object, template: Template, class_names: Sequence[str], owner: str) -> Item:
    """`item` with `label` in the form of the validation set's, so that the step recodes both alike."""
    if len(template.labels) != 1:
        raise TCAVError(f"{owner} has `labels`, but validation items have no one field for them. Leave them out.")
    (path,) = template.labels
    like = node_at(template.like, path)
    if isinstance(label, str) and not isinstance(like, str):
        if label not in class_names:
            choices = suggest(label, class_names) if class_names else "The dataset names no classes, so give numbers."
            raise TCAVError(f"{owner} has the label {label!r}, which is no class. {choices}")
        label = class_names.index(label)
    try:
        label = _in_form_of(like, label)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TCAVError(f"{owner} has the label {label!r}, but validation labels look like {like!r}.") from error
    return map_fields(item, lambda where, field: label if where == path else field)


def _in_form_of(like: object, label: object) -> object:
    if isinstance(like, str):
        return str(label)
    template, value = torch.as_tensor(like), torch.as_tensor(label)
    if value.numel() == 1 < template.numel():
        value = torch.nn.functional.one_hot(value.long(), template.numel())
    if not (value.to(template.dtype) == value).all() and not template.is_floating_point():
        raise ValueError("not a whole number")
    value = value.reshape(template.shape).to(template.dtype)
    return value if isinstance(like, Tensor) else value.numpy() if isinstance(like, np.ndarray) else value.tolist()


def _as_classes(folders: Sequence[str], class_names: Sequence[str]) -> list[object] | None:
    by_folder = {name.casefold(): name for name in class_names}
    is_dummy = len(set(folders)) == 1 and folders[0].isdigit()  # As in `striped/0/`, made only to suit ImageFolder.
    if is_dummy or not all(folder.casefold() in by_folder for folder in folders):
        return None
    return [by_folder[folder.casefold()] for folder in folders]


def _root(dataset: object) -> object:
    return _root(dataset.dataset) if isinstance(dataset, Subset) else dataset
