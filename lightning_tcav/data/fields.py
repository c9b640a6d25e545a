"""Batches and items as trees: listing, replacing and copying their fields.

A *field* is a leaf: a tensor, an array, a list of words or numbers, or an object of any other kind. Its
*path* is the keys and positions that lead to it.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sized
from numbers import Number
from typing import TypeAlias, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

Item: TypeAlias = object  # One example, as a Dataset gives it.
Batch: TypeAlias = object  # Several, as a DataLoader gives them.
FieldPath: TypeAlias = tuple[Hashable, ...]
SCALARS = (str, bytes, Number, np.generic, type(None))
Tree = TypeVar("Tree")


def fields_of(tree: object, path: FieldPath = (), *, whole: tuple[type, ...] = ()) -> dict[FieldPath, object]:
    """Every field by its path. Instances of `whole` are not taken apart."""
    children = None if isinstance(tree, whole) else _children(tree, path)
    if children is None:
        return {path: tree}
    found: dict[FieldPath, object] = {}
    for key, child in children.items():
        found |= fields_of(child, (*path, key), whole=whole)
    return found


def map_fields(
    tree: Tree, change: Callable[[FieldPath, object], object], path: FieldPath = (), *, whole: tuple[type, ...] = ()
) -> Tree:
    """New containers of the same types, with `change(path, field)` in place of each field."""
    children = None if isinstance(tree, whole) else _children(tree, path)
    if children is None:
        return cast(Tree, change(path, tree))
    changed = {key: map_fields(child, change, (*path, key), whole=whole) for key, child in children.items()}
    if isinstance(tree, tuple | list):
        build: Callable[..., Tree] = type(tree)
        return build(*changed.values()) if hasattr(tree, "_fields") else build(changed.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return cast(Tree, changed)
    twin = copy.copy(tree)
    for key, value in changed.items():
        if isinstance(twin, MutableMapping) or _is_graph(twin):
            twin[key] = value  # type: ignore[index]
        else:
            object.__setattr__(twin, str(key), value)  # The dataclass may be frozen.
    return twin


def map_tensors(tree: Tree, change: Callable[[Tensor], object]) -> Tree:
    return map_fields(tree, lambda _, field: change(field) if isinstance(field, Tensor) else field)


def plain(tensor: Tensor) -> Tensor:
    """Without a subclass such as MONAI's `MetaTensor`, which would drag its metadata through our arithmetic."""
    holds_its_own_data = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if holds_its_own_data and type(tensor) is not Tensor else tensor


def tensors_of(tree: object) -> list[Tensor]:
    return [field for field in fields_of(tree).values() if isinstance(field, Tensor)]


def copy_of(tree: Tree) -> Tree:
    """A copy that shares nothing, so that it survives code that changes its batch in place."""
    with torch.inference_mode(False):  # Autograd cannot use a tensor that was made in inference mode.
        return map_fields(tree, lambda _, f: f.detach().clone() if isinstance(f, Tensor) else copy.deepcopy(f))


def node_at(tree: object, path: FieldPath) -> object:
    """The field or container that `path` leads to."""
    for depth, key in enumerate(path):
        tree = (_children(tree, path[:depth]) or {})[key]
    return tree


def describe(path: FieldPath) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def extent(field: object) -> int:
    """How many values an array, list or text holds."""
    if isinstance(field, Tensor | np.ndarray):
        return math.prod(field.shape)
    return len(field) if isinstance(field, Sized) else 0


def bytes_of(tree: object) -> int:
    """Roughly the memory that `tree` takes."""
    total = 0
    for field in fields_of(tree).values():
        to_dict = getattr(field, "to_dict", None)  # Heterogeneous graphs keep their tensors behind this.
        total += bytes_of(to_dict()) if to_dict else getattr(field, "nbytes", 64 * extent(field))
    return total


def _is_graph(tree: object) -> bool:
    """Whether `tree` is PyTorch Geometric's `Data`, which holds its fields as a dict does."""
    return any(base.__name__ == "Data" and base.__module__.startswith("torch_geometric") for base in type(tree).__mro__)


def _children(tree: object, path: FieldPath) -> Mapping[Hashable, object] | None:
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, Mapping):
        return tree
    if _is_graph(tree):
        return dict(tree.to_dict())  # type: ignore[attr-defined]
    if isinstance(tree, tuple | list):
        # A list of words or numbers is one field, but an item such as ("some text", 1) has two.
        is_item = isinstance(tree, tuple) and (not path or hasattr(tree, "_fields"))
        return None if not is_item and all(isinstance(part, SCALARS) for part in tree) else dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None
